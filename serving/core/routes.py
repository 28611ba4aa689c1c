"""The routing table that the watcher publishes. It travels as `reports` do."""

import hashlib
import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from serving.core.calls import Batching
from serving.errors import Code, ServingError, invalid


class ModelSpec(NamedTuple):
    """What a call asks for. With neither a version nor a label, the default version."""

    name: str
    version: int | None = None
    label: str | None = None


@dataclass(frozen=True)
class VersionStatus:
    version: int
    state: str  # START, LOADING, AVAILABLE, UNLOADING or END
    code: Code = Code.OK
    message: str = ""


@dataclass(frozen=True)
class RequestLogging:
    prefix: str
    rate: float


@dataclass(frozen=True)
class Address:
    replica: str
    node: str
    socket: str
    cpus: int = 1
    pid: int = 0
    gpus: str = ""
    leaving: bool = False


@dataclass(frozen=True)
class Route:
    instance: str
    version: int
    host: str | None
    replicas: tuple[Address, ...] = ()
    signature_defs: bytes = b""
    batching: Batching | None = None
    max_concurrency: int | None = None
    automatic: bool = False  # It is batched unasked.
    on_gpu: bool = False


@dataclass(frozen=True)
class Experiment:
    """A version that gets copies of live calls, or a share of them, and is judged by them."""

    route: Route
    stage: int
    mirror_rate: float = 0.0
    share: float = 0.0
    threshold: float = 0.5


@dataclass(frozen=True)
class ModelRoutes:
    versions: dict[int, Route] = field(default_factory=dict)
    default: int | None = None
    labels: dict[str, int] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)
    statuses: tuple[VersionStatus, ...] = ()
    experiment: Experiment | None = None
    remember_calls: bool = False
    logging: RequestLogging | None = None
    platform: str = ""
    internal: bool = False  # Only other models may call it.
    awake: bool = True  # False while it is being unloaded for good.


@dataclass(frozen=True)
class Table:
    serial: int = 0
    models: dict[str, ModelRoutes] = field(default_factory=dict)
    ready: bool = False
    on_demand: frozenset[str] = frozenset()  # Models that may be loaded for a call.

    def changes_since(self, old: "Table") -> "Changes":
        names = self.on_demand is not old.on_demand
        return Changes(
            serial=self.serial,
            models={n: each for n, each in self.models.items() if each is not old.models.get(n)},
            removed=frozenset(old.models.keys() - self.models.keys()),
            ready=self.ready,
            toggled=self.on_demand ^ old.on_demand if names else frozenset(),
        )

    def after(self, changes: "Changes") -> "Table":
        models = self.models | changes.models
        for name in changes.removed:
            del models[name]
        on_demand = self.on_demand ^ changes.toggled if changes.toggled else self.on_demand
        return Table(changes.serial, models, changes.ready, on_demand)

    def version(self, spec: ModelSpec) -> int | None:
        """The version that a spec names, by number or by label."""
        if spec.label is None:
            return spec.version
        model = self.models.get(spec.name)
        if not model or spec.label not in model.labels:
            raise invalid(f"Unrecognized servable version label: {spec.label[:200]}")
        return model.labels[spec.label]

    def resolve(self, spec: ModelSpec, key: bytes = b"", nested: bool = False) -> Route:
        version, model = self.version(spec), self.models.get(spec.name)
        if model and (nested or not model.internal):
            if version is None:
                version = pick(model.shares, key) if model.shares else model.default
            if version in model.versions:
                return model.versions[version]
        name = spec.name[:200]
        wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {wanted}")

    def resolve_steadily(self, spec: ModelSpec) -> Route:
        """For metadata, which should not vary from call to call while traffic is split."""
        return self.resolve(spec, b"metadata")

    def statuses(self, spec: ModelSpec) -> list[VersionStatus]:
        version, model = self.version(spec), self.models.get(spec.name, ModelRoutes())
        if found := [each for each in model.statuses if version in (None, each.version)]:
            return found
        which = "any versions" if version is None else f"version {version}"
        raise ServingError(Code.NOT_FOUND, f"Could not find {which} of model {spec.name[:200]}")


@dataclass(frozen=True)
class Changes:
    """From one table to a later one."""

    serial: int
    models: dict[str, ModelRoutes]
    removed: frozenset[str]
    ready: bool
    toggled: frozenset[str]  # The names that enter or leave `on_demand`.


def pick(shares: dict[int, float], key: bytes) -> int:
    """Weighted rendezvous hashing: raising one share only ever moves keys to that version."""

    def score(version: int) -> float:
        if not key:
            return random.expovariate(shares[version])
        digest = hashlib.blake2b(b"%d:%b" % (version, key), digest_size=6).digest()
        return -math.log((int.from_bytes(digest) + 0.5) / 2**48) / shares[version]

    return min(shares, key=score)
