"""What the manager knows about models, their versions and the replicas that hold them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from serving.config.models import BatchingConfig, ModelConfig, Resources
from serving.errors import Code
from serving.lifecycle.evidence import Evidence
from serving.lifecycle.record import Record
from serving.lifecycle.table import Address
from serving.loaders.base import Inspection, LoadOptions
from serving.protocol.signature import Rows


@dataclass(frozen=True)
class Found:
    """A version's files, as the last poll saw them."""

    folder: str
    fingerprint: str  # Of what the files that it uses hold.
    size: int = 0
    changing: bool = False
    problem: str = ""
    traits: Inspection = field(default_factory=Inspection)
    stamp: str = ""  # Of when they were written.
    format_1_fingerprint: str = ""
    unsettled: str = ""  # Why it may not have all arrived.


@dataclass(frozen=True)
class Listing:
    folders: dict[int, str] = field(default_factory=dict)
    found: dict[int, Found] = field(default_factory=dict)  # Only versions that matter are read.
    problem: str = ""
    listed_at: float = 0.0
    checked_at: float = 0.0  # When `found` was last read afresh.


@dataclass(frozen=True)
class Spec:
    """Everything that decides what a load gives. Where it differs, a new load is needed."""

    model: str
    version: int
    base_path: str
    folder: str
    fingerprint: str
    size: int
    traits: Inspection
    platform: str
    options: LoadOptions
    resources: Resources
    isolation: str | None
    stamp: str = field(default="", compare=False)


@dataclass(frozen=True)
class SignatureInfo:
    rows: Rows
    effect: str = ""  # What writes state.
    problem: str = ""  # Why it can never run.


@dataclass(frozen=True)
class Info:
    """What a replica learned by loading."""

    signature_defs: bytes = b""
    batching: BatchingConfig | None = None
    load_seconds: float = 0.0
    warmup_seconds: float = 0.0
    note: str = ""
    signatures: dict[str, SignatureInfo] = field(default_factory=dict)

    @property
    def stateful(self) -> bool:
        return any(each.effect for each in self.signatures.values())


class Mishap(NamedTuple):
    """Why a load failed."""

    code: Code
    message: str
    warmup_seconds: float | None = None  # If it was the warmup that failed.


class Phase(Enum):
    LOADING = "loading"
    LOADED = "loaded"  # Warm, and waiting for a listing that shows the same files.
    READY = "ready"
    DRAINING = "draining"  # Out of the routing table, while gateways finish its calls.
    STOPPING = "stopping"


@dataclass
class Instance:
    """One load of one version."""

    id: str
    spec: Spec
    since: float  # When it entered its phase.
    phase: Phase = Phase.LOADING
    host: str | None = None  # None while it is scaled to zero.
    info: Info | None = None
    stale: bool = False  # It serves until another instance of the version takes over.
    began: float | None = None  # When a replica started to load it.
    progress_at: float = 0.0
    replicas: int = 1
    lent: int = 0  # Replicas given up to make room for its successor.
    busy_at: float = 0.0  # When it last needed all of `replicas`.
    serial: int = 0  # The first routing table that shows its present state.
    mixing: frozenset[str] = frozenset()  # Signatures whose batches have failed a check.
    stuck_runs: int = 0

    @property
    def stateful(self) -> bool:
        """Until it has loaded, this is assumed where its files leave it open."""
        if self.info:
            return bool(self.spec.traits.stateful or self.info.stateful)
        return self.spec.traits.stateful is not False


@dataclass(frozen=True)
class Failure:
    spec: Spec
    code: Code
    message: str
    count: int
    retry_at: float | None
    warmup_seconds: float | None = None


@dataclass
class Model:
    config: ModelConfig
    options: LoadOptions
    record: Record | None = None  # None until the state file has been read.
    listing: Listing = field(default_factory=Listing)
    instances: dict[str, Instance] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    isolated: set[int] = field(default_factory=set)  # Versions that crashed a shared replica.
    removed: bool = False
    # What the last plan decided.
    aspired: tuple[int, ...] = ()
    serving: dict[int, Instance] = field(default_factory=dict)
    default: int | None = None
    labels: dict[str, int] = field(default_factory=dict)
    candidate: Instance | None = None
    ended: list[int] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    waiting: str = ""
    shadowed: tuple[str, Evidence] | None = None

    def spec(self, version: int) -> Spec | None:
        """None unless the version's files are whole."""
        found, config = self.listing.found.get(version), self.config
        if not found or found.problem:
            return None
        return Spec(
            model=config.name,
            version=version,
            base_path=config.base_path,
            folder=found.folder,
            fingerprint=found.fingerprint,
            size=found.size,
            traits=found.traits,
            platform=config.model_platform,
            options=self.options,
            resources=config.resources,
            isolation=config.isolation,
            stamp=found.stamp,
        )

    def failure(self, version: int) -> Failure | None:
        """A failure is forgotten when the files are written again, or the settings change."""
        failure = self.failures.get(version)
        return failure if failure and self.is_current(failure.spec) else None

    def is_current(self, spec: Spec) -> bool:
        """Whether nothing has been written to a version since `spec` was made."""
        now = self.spec(spec.version)
        return now is not None and (now, now.stamp) == (spec, spec.stamp)

    def problem(self, version: int) -> str:
        """Why a version cannot serve, if that is known."""
        found, failure = self.listing.found.get(version), self.failure(version)
        if version in self.serving:
            return ""
        return failure.message if failure else found.problem if found else ""

    def in_phase(self, *phases: Phase) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.phase in phases]


@dataclass
class HeardReplica:
    address: Address
    seen_at: float
    loaded: frozenset[str] = frozenset()
    memory: int = 0


@dataclass
class Host:
    """A Serve deployment: one instance's own, or one that small versions share."""

    name: str
    shared: bool
    resources: Resources
    spread_gpus: bool = False
    most_per_node: int | None = None
    stateful: bool = False
    has_neighbours: bool = False  # Something was serving when it was placed, so it loads gently.
    count: int = 1
    specs: dict[str, Spec] = field(default_factory=dict)
    replicas: dict[str, HeardReplica] = field(default_factory=dict)
    closed: bool = False  # Takes no more versions.
    suspects: set[str] = field(default_factory=set)  # Instances that had calls when it died.
    suspected_at: float = 0.0
    most_loaded: int = 0
    settled_memory: int = 0  # Its memory when it first held that many.


@dataclass(frozen=True)
class Cluster:
    """What Ray and Serve say of it."""

    apps: set[str]
    crashed: dict[str, str]  # The apps that cannot be started, and why.
    gpus: tuple[int, ...]  # On each node.
    dead_nodes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ReplicaReport:
    host: str
    address: Address
    loading: frozenset[str] = frozenset()
    loaded: frozenset[str] = frozenset()
    infos: dict[str, Info] = field(default_factory=dict)
    failures: dict[str, Mishap] = field(default_factory=dict)
    mixing: dict[str, frozenset[str]] = field(default_factory=dict)  # Signatures, by instance.
    crashed: frozenset[str] = frozenset()  # Were loading when this replica's forerunner died.
    memory: int = 0


@dataclass(frozen=True)
class Orders:
    """The answer to a ReplicaReport."""

    keep: set[str] = field(default_factory=set)
    load: dict[str, Spec] = field(default_factory=dict)
    describe: set[str] = field(default_factory=set)  # Instances whose Info is wanted.
    replacing: bool = False  # Another replica of the host holds what this one is to load.
