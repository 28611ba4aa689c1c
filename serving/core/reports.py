"""What gateways and replicas tell the watcher, and what it answers.

These travel as msgpack. During an upgrade the two ends may be of different releases, so a field
is never renamed, and a new one has a default.
"""

import os
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import msgspec

from serving.core.evidence import Evidence, Tally
from serving.core.progress import Line
from serving.core.routes import Address, Changes, Table
from serving.core.specs import Info, LoadError, Spec

T = TypeVar("T")
SIBLING = "_and_"  # Between the name of a node's first gateway and the number of a further one.


@dataclass(frozen=True)
class Staging:
    cache: str  # Empty for a folder of the node's own.
    cache_bytes: int
    read_batching: bool


@dataclass(frozen=True)
class Assignment:
    """What a replica is started with."""

    host: str
    own: dict[str, Spec]  # Empty for a shared one, which asks the watcher.
    staging: Staging
    gently: bool = False
    cpus: float = 0.0
    gpus: float = 0.0
    spread_gpus: bool = False
    log_format: str = "text"


@dataclass(frozen=True)
class ReplicaReport:
    host: str
    address: Address
    known: frozenset[str] = frozenset()  # The instances that it has been told to load.
    loading: frozenset[str] = frozenset()
    loaded: frozenset[str] = frozenset()
    infos: dict[str, Info] = field(default_factory=dict)
    failures: dict[str, LoadError] = field(default_factory=dict)
    mixing: dict[str, frozenset[str]] = field(default_factory=dict)  # Signatures, by instance.
    crashed: frozenset[str] = frozenset()  # Were loading when this replica's forerunner died.
    faulted: bool = False  # That one crashed by itself, and was not killed.
    memory: int = 0
    lines: tuple[Line, ...] = ()
    room: int = 0  # If Python is what limits it, how many more like it its node could run.


@dataclass(frozen=True)
class Orders:
    """The answer to a ReplicaReport."""

    keep: frozenset[str] = frozenset()
    load: dict[str, Spec] = field(default_factory=dict)
    describe: frozenset[str] = frozenset()  # Instances whose Info is wanted.
    revision: int = 0  # Of what its host is to hold.
    replacing: bool = False  # Another replica of the host holds what this one is to load.


@dataclass(frozen=True, order=True)
class Stuck:
    """Runs that go on long after their callers have left."""

    share: float = 0.0  # Of the worst replica's `max_concurrency`.
    runs: int = 0


@dataclass
class News:
    """What has happened at a gateway. It is sent again until the watcher has answered."""

    id: str = ""
    traffic: dict[tuple[str, int], Tally] = field(default_factory=dict)
    evidence: dict[tuple[str, int], Evidence] = field(
        default_factory=dict
    )  # By instance and stage.
    lines: list[Line] = field(default_factory=list)
    # By model and version, sums over calls: 1; seconds in all, running, queued; batch rows.
    splits: dict[tuple[str, int], list[float]] = field(default_factory=dict)


@dataclass
class GatewayReport:
    name: str
    serial: int
    listening: bool = False
    problem: str = ""
    port_taken: bool = False  # The problem is that another process listens there.
    stopped: bool = False
    pid: int = field(default_factory=os.getpid)
    load: dict[str, int] = field(default_factory=dict)  # Most calls queued or running, by instance.
    stuck: dict[str, Stuck] = field(default_factory=dict)
    news: News = field(default_factory=News)
    busy: float = 0.0  # Its share of one core.
    room: int = 0  # How many more gateways its node could run.
    cpus: int = 1
    takes_changes: bool = False
    running: frozenset[str] = frozenset()  # The instances that have calls at this moment.


@dataclass(frozen=True)
class Update:
    """The answer to a GatewayReport."""

    table: Table | None = None  # If it is new to that gateway.
    stop: bool = False
    has_siblings: bool = False  # Other gateways share its ports.
    shed: bool = False  # One of them should take some of its connections.
    changes: Changes | None = None  # In place of a table.


def first_sibling(gateway: str) -> str:
    first, mark, number = gateway.rpartition(SIBLING)
    return first if mark and number.isdecimal() else gateway


pack = msgspec.msgpack.encode
_decoder = cache(msgspec.msgpack.Decoder)


def unpack(kind: type[T], data: bytes) -> T:
    value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return value
