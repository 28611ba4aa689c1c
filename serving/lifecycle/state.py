"""What one model's `step` is given, and what it gives. All of it is frozen."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.core.evidence import Evidence
from serving.core.record import Record
from serving.core.reports import Stuck
from serving.core.routes import Address, ModelSpec
from serving.core.specs import Info, Listing, LoadError, LoadOptions, Reservation, Spec


@dataclass(frozen=True)
class ShardOf:
    model: str
    version: int
    fingerprint: str
    number: int
    count: int


@dataclass(frozen=True)
class Desired:
    config: ModelConfig
    options: LoadOptions
    server: ServerConfig
    removed: bool = False
    shard_of: ShardOf | None = None


class Phase(Enum):
    LOADING = "loading"
    LOADED = "loaded"  # Warm, and waiting for a listing that shows the same files.
    READY = "ready"
    DRAINING = "draining"  # Out of the routing table, while gateways finish its calls.
    STOPPING = "stopping"


@dataclass(frozen=True)
class Instance:
    """One load of one version."""

    id: str
    spec: Spec
    since: float  # When it entered its phase.
    phase: Phase = Phase.LOADING
    shared: bool = False
    info: Info | None = None
    stale: bool = False  # It serves until another instance of the version takes over.
    replicas: int = 1
    lent: int = 0  # Replicas given up to make room for its successor.
    borrowed_at: float = 0.0  # When its forerunner last gave one up.
    busy_at: float = 0.0  # When it last needed all of `replicas`.
    serial: int = 0  # The first routing table that shows its present role.
    announced: bool = False  # Every gateway has had it in its table.
    mixing: frozenset[str] = frozenset()  # Signatures whose batches have failed a check.

    @property
    def on_cpu(self) -> bool:
        return bool(self.info and self.info.device == "CPU")

    @property
    def stateful(self) -> bool:
        """Until it has loaded, this is assumed where its files leave it open."""
        if self.info:
            return bool(self.spec.traits.stateful or self.info.stateful)
        return self.spec.traits.stateful is not False


@dataclass(frozen=True)
class Failure:
    spec: Spec
    error: LoadError
    at: float
    count: int
    retry_at: float | None
    spent: bool  # It has had all of --max_num_load_retries.


@dataclass(frozen=True)
class Trying:
    """The instance that gets copies or a share of the calls."""

    instance: str
    stage: int
    mirror_rate: float = 0.0
    share: float = 0.0


@dataclass(frozen=True)
class Status:
    """What `step` last decided. The next watcher gets it in the snapshot."""

    instances: dict[str, Instance] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    isolated: frozenset[int] = frozenset()  # Versions that may not share a replica.
    aspired: tuple[int, ...] = ()
    serving: dict[int, str] = field(default_factory=dict)  # Instances, by version.
    default: int | None = None
    labels: dict[str, int] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)
    candidate_version: int | None = None
    candidate: str | None = None  # Its instance, once that is ready.
    trying: Trying | None = None
    ended: tuple[int, ...] = ()


@dataclass(frozen=True)
class Running:
    """What the fleet knows of one instance."""

    host: str | None = None  # None before it is placed, while scaled to zero, and at its end.
    holders: tuple[Address, ...] = ()
    wanted_replicas: int = 0
    started_replicas: int = 0
    reservation: Reservation = field(default_factory=Reservation)
    spread_gpus: bool = False
    most_per_node: int | None = None
    closed: bool = False  # Its shared host is being replaced.
    outdated: bool = False  # Its host runs another release.
    gone: bool = True  # No process has it in memory.
    memory: int = 0  # Of its replicas, whatever else they hold.
    neighbours: int = 0  # The other instances on its host.
    began_at: float | None = None  # When a replica started to load it.
    progress_at: float = 0.0
    info: Info | None = None
    error: LoadError | None = None
    culprit: bool = False  # It has crashed a shared replica.
    mixing: frozenset[str] = frozenset()
    calls: int = 0
    room: int = 0  # For more replicas, where Python limits each that there is.
    stuck: Stuck = field(default_factory=Stuck)


@dataclass(frozen=True)
class Surroundings:
    """What a model's step needs to know of the rest of the server."""

    version_count: int = 1  # Of all models.
    gpu_share: int = 0  # The GPUs that fall to a model which takes them unasked.
    next_serial: int = 1  # Of the routing table.
    gateway_serial: float = 0  # Every gateway has this table, or a later one.
    unique: str = ""  # Differs in every step, for naming instances.


@dataclass(frozen=True)
class Wait:
    """Why a composite version cannot load yet."""

    why: str
    lasting: bool  # Waiting alone will not end it.


@dataclass(frozen=True)
class Parts:
    kept: Mapping[Any, str] = field(
        default_factory=dict
    )  # Its versions that a model uses, and which.
    waits: Mapping[tuple[ModelSpec, ...], Wait | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Observed:
    status: Status = field(default_factory=Status)
    listing: Listing = field(default_factory=Listing)
    record: Record | None = None  # None until the state file has been read.
    running: Mapping[str, Running] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)  # Of the present `trying`.
    around: Surroundings = field(default_factory=Surroundings)
    parts: Parts = field(default_factory=Parts)
    held: bool = False  # It may not begin to load before there is room.
    busy: bool = False  # It loads on demand, and has so many calls that it shares no replica.


class Model:
    """A read-only view of one model, with the questions that the lifecycle asks of it."""

    def __init__(self, desired: Desired, observed: Observed) -> None:
        self.desired, self.observed = desired, observed
        self.config, self.server = desired.config, desired.server
        self.status, self.listing, self.record = observed.status, observed.listing, observed.record
        instances = self.status.instances
        self.serving = {v: instances[key] for v, key in self.status.serving.items()}
        self.candidate = instances.get(self.status.candidate or "")
        # The instance that answers calls which name no version.
        self.incumbent = None if self.status.default is None else self.serving[self.status.default]

    def changed(self, **fields: Any) -> "Model":
        """With these fields of its status replaced."""
        return Model(self.desired, replace(self.observed, status=replace(self.status, **fields)))

    def with_instance(self, instance: Instance, **fields: Any) -> "Model":
        instances = self.status.instances | {instance.id: replace(instance, **fields)}
        return self.changed(instances=instances)

    def running(self, instance: Instance) -> Running:
        return self.observed.running.get(instance.id) or Running()

    def in_phase(self, *phases: Phase) -> list[Instance]:
        return [each for each in self.status.instances.values() if each.phase in phases]

    @property
    def has_moved(self) -> bool:
        """Whether the incumbent came from another base path than the config now names."""
        return bool(self.incumbent and self.incumbent.spec.base_path != self.config.base_path)

    def spec(self, version: int) -> Spec | None:
        """None unless the version's files are whole."""
        found, config = self.listing.found.get(version), self.config
        if not found or found.problem:
            return None
        traits, options, resources = (
            found.traits,
            self.desired.options,
            Reservation(**dict(config.resources)),
        )
        if options.fans_out:
            files = hashlib.sha256(f"{config.name} {config.base_path} {found.fingerprint}".encode())
            prefix = f"{config.name[:900]}/{version}-{files.hexdigest()[:8]}/shard"
            names = (f"{prefix}-{n + 1}-of-{options.shards}" for n in range(options.shards))
            traits, resources = (
                replace(traits, uses=tuple(ModelSpec(n, version) for n in names)),
                Reservation(),
            )
        return Spec(
            model=config.name,
            version=version,
            base_path=config.base_path,
            folder=found.folder,
            fingerprint=found.fingerprint,
            size=found.size,
            traits=traits,
            platform=config.model_platform,
            options=options,
            resources=resources,
            isolation=config.isolation,
            stamp=found.stamp,
        )

    def is_current(self, spec: Spec) -> bool:
        """Whether nothing has been written to a version since `spec` was made."""
        now = self.spec(spec.version)
        return now is not None and (now, now.stamp) == (spec, spec.stamp)

    def failure(self, version: int) -> Failure | None:
        """A failure is forgotten when the files are written again, or the settings change."""
        failure = self.status.failures.get(version)
        return failure if failure and self.is_current(failure.spec) else None

    def files_problem(self, version: int) -> str:
        """Why the files that a version has now cannot serve, if that is known."""
        found, failure = self.listing.found.get(version), self.failure(version)
        if not failure and (wait := self.part_wait(version)) and wait.lasting:
            return wait.why
        return failure.error.message if failure else found.problem if found else ""

    def part_wait(self, version: int) -> Wait | None:
        found = self.listing.found.get(version)
        spec = found and (found.traits.uses or self.desired.options.fans_out) and self.spec(version)
        if not spec:
            return None
        return self.observed.parts.waits.get(
            spec.traits.uses, Wait("It waits for its parts.", False)
        )

    def problem(self, version: int) -> str:
        return "" if version in self.serving else self.files_problem(version)

    def is_idle(self, instance: Instance) -> bool:
        """Every gateway knows of the instance's present role, and has no call for it."""
        known = self.observed.around.gateway_serial >= instance.serial
        return known and not self.running(instance).calls
