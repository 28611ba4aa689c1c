"""The Serve apps that should run: one for each host, and a gateway for each node in use."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import msgspec

from serving.config.settings import Listener, Settings
from serving.core.reports import SIBLING, Assignment, GatewayReport, Staging, first_sibling
from serving.core.specs import Reservation
from serving.lifecycle.fleet import Cluster, Fleet, Host
from serving.pressure import BUSY

# A gateway outlives its node's last replica by this long, so that a swap does not close it.
_GATEWAY_LINGER_SECONDS = 20.0
_IDLE = 0.4  # A share of a core.


@dataclass(frozen=True)
class HostApp:
    assignment: Assignment
    resources: Reservation
    most_per_node: int | None
    stateful: bool
    replicas: int


@dataclass(frozen=True)
class GatewayApp:
    listener: Listener
    node: str
    on_head: bool
    replicas: int = 1


# By name. None is for an app of other settings or another release, which is left as it is.
Wanted = dict[str, HostApp | GatewayApp | None]


class Backend(Protocol):
    """What a watcher needs of Ray. The methods block."""

    prefix: str  # Of the names of this watcher's apps.
    head: str  # The node that the watcher runs on.

    def deploy(self, wanted: Wanted) -> None:
        """Deletes the apps that `wanted` does not name."""

    def observe(self) -> Cluster: ...

    def step_aside(self, loaders: frozenset[int] | None) -> None:
        """Keep Ray's processes and these off the CPU that loads leave to calls. None ends that."""

    def save_snapshot(self, snapshot: bytes) -> None: ...

    def load_snapshot(self) -> bytes | None: ...


def gateway_prefix(prefix: str, node: str = "") -> str:
    return f"{prefix}-.gateway-{node[:8]}"


class Apps:
    def __init__(self, fleet: Fleet, settings: Settings, head: str) -> None:
        self._fleet, self._settings, self._head = fleet, settings, head
        self._nodes = {head: 0.0}  # When each last held a replica.
        self._counts: dict[str, int] = {}  # Of gateways, by the name of a node's first.
        # A slow hash, since Ray stores the name, and a quick one would let keys be guessed.
        kind = fleet.release, settings.listener, settings.secrets
        data = msgspec.msgpack.encode(kind, order="deterministic")
        self._kind = hashlib.scrypt(data, salt=fleet.prefix.encode(), n=2**13, r=8, p=1).hex()[:8]

    def _gateway_name(self, node: str) -> str:
        return f"{gateway_prefix(self._fleet.prefix, node)}-{self._kind}"

    def head_gateway(self) -> str:
        """While it is being replaced, the old one."""
        return next(iter(self._outgoing(self._head)), self._gateway_name(self._head))

    def _outgoing(self, node: str) -> list[str]:
        """Gateways that go on until their successor listens, or needs a port that they hold."""
        fleet, name = self._fleet, self._gateway_name(node)
        if (heard := fleet.gateways.get(name)) and (heard[1].listening or heard[1].port_taken):
            return []
        prefix = gateway_prefix(fleet.prefix, node)
        return [
            app
            for app in fleet.cluster.apps
            if app.startswith(prefix) and first_sibling(app) != name
        ]

    def _siblings(self, name: str) -> list[GatewayReport]:
        """Those that listen, with the gateway `name` itself."""
        reports = (report for _, report in self._fleet.gateways.values() if report.listening)
        return [each for each in reports if first_sibling(each.name) == first_sibling(name)]

    def _count(self, node: str) -> int:
        """It never falls, since a node's counters would fall with it."""
        name = self._gateway_name(node)
        listening = self._siblings(name)
        known = sum(first_sibling(app) == name for app in self._fleet.cluster.apps)
        count = max(self._counts.get(name, 1), known)
        if asked := self._settings.listener.gateways_per_node:
            count = asked if listening else count  # The first binds the ports.
        elif len(listening) == count and all(e.room and e.busy > BUSY for e in listening):
            count = max(count, min(count + min(count, listening[0].room), listening[0].cpus // 2))
        self._counts[name] = count
        return count

    def balance(self, report: GatewayReport) -> tuple[bool, bool]:
        """Whether a gateway has siblings, and whether one is so idle that it should take more."""
        loads = [each.busy for each in self._siblings(report.name)]
        return len(loads) > 1, len(loads) > 1 and report.busy > BUSY and min(loads) < _IDLE

    def wanted(self, now: float) -> Wanted:
        fleet = self._fleet
        self._nodes |= dict.fromkeys({self._head, *fleet.nodes_in_use()}, now)
        self._nodes = {
            node: at
            for node, at in self._nodes.items()
            if now - at < _GATEWAY_LINGER_SECONDS and node not in fleet.cluster.dead_nodes
        }
        wanted: Wanted = {name: self._host_app(host) for name, host in fleet.hosts.items()}
        for node in self._nodes:
            wanted |= dict.fromkeys(self._outgoing(node))
            gateway = GatewayApp(self._settings.listener, node, node == self._head)
            name = self._gateway_name(node)
            wanted[name] = gateway
            wanted |= {f"{name}{SIBLING}{n}": gateway for n in range(1, self._count(node))}
        return wanted

    def _host_app(self, host: Host) -> HostApp | None:
        if host.release != self._fleet.release:
            return None
        config = self._settings.config
        assignment = Assignment(
            host=host.name,
            own={} if host.shared else dict(host.specs),
            staging=Staging(
                cache=config.cache_dir and f"{config.cache_dir}/tenserve",
                cache_bytes=config.cache_bytes,
                read_batching=config.enable_per_model_batching_parameters,
            ),
            gently=host.gently,
            cpus=host.resources.cpus or 0,
            gpus=host.resources.gpus or 0,
            spread_gpus=host.spread_gpus,
            log_format=config.log_format,
        )
        return HostApp(assignment, host.resources, host.most_per_node, host.stateful, host.count)
