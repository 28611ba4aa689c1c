"""The hosts that should exist, and the replicas and gateways that have been heard from."""

from dataclasses import dataclass, field

from serving.config.models import Resources
from serving.config.server import ServerConfig
from serving.lifecycle import placement
from serving.lifecycle.state import HeardReplica, Host, Instance, ReplicaReport
from serving.lifecycle.table import Address, GatewayReport

# A replica that has not checked in for this long is routed around.
REPLICA_LEASE_SECONDS = 9.0
GATEWAY_LEASE_SECONDS = 15.0


@dataclass
class Fleet:
    prefix: str
    gpus: tuple[int, ...] = ()  # On each node.
    hosts: dict[str, Host] = field(default_factory=dict)
    gateways: dict[str, tuple[float, GatewayReport]] = field(default_factory=dict)
    apps: set[str] = field(default_factory=set)  # What Serve runs now, wanted or not.
    dead_nodes: frozenset[str] = frozenset()
    issued: int = 0

    def new_name(self, kind: str) -> str:
        self.issued += 1
        return f"{self.prefix}-{kind}-{self.issued}"

    def place(self, instance: Instance, shared: bool, config: ServerConfig) -> None:
        spec = instance.spec
        host = (
            next((h for h in self.hosts.values() if placement.has_room(h, spec)), None)
            if shared
            else None
        )
        if host is None and shared:
            host = Host(self.new_name("shared"), True, Resources())
        elif host is None:
            model = "".join(c if c.isascii() and c.isalnum() else "_" for c in spec.model[:40])
            name = self.new_name(f"{model}-v{spec.version}")
            host = placement.dedicated_host(name, spec, config, sum(self.gpus))
            replicas = (each for other in self.hosts.values() for each in other.replicas.values())
            host.has_neighbours = any(replica.loaded for replica in replicas)
        self.hosts[host.name] = host
        host.specs[instance.id] = spec
        instance.host = host.name

    def release(self, instance: Instance) -> None:
        if host := self.hosts.get(instance.host or ""):
            host.specs.pop(instance.id, None)
            if not host.specs:
                del self.hosts[host.name]

    def holders(self, instance: Instance) -> tuple[Address, ...]:
        host = self.hosts.get(instance.host or "")
        replicas = host.replicas.values() if host else ()
        return tuple(each.address for each in replicas if instance.id in each.loaded)

    def is_gone(self, instance: Instance) -> bool:
        """Whether the memory of a released instance is free again."""
        if instance.host in self.hosts:
            return not self.holders(instance)
        return instance.host not in self.apps

    def hear_replica(self, host: Host, report: ReplicaReport, now: float) -> bool:
        """Returns whether that changes any route."""
        before = host.replicas.get(report.address.replica)
        if before is None and host.shared:
            # The last one has died, unless Serve is moving the host off a node that drains.
            node = report.address.node
            host.replicas = {k: r for k, r in host.replicas.items() if r.address.node != node}
            host.most_loaded = 0
        host.replicas[report.address.replica] = HeardReplica(
            report.address, now, report.loaded, report.memory
        )
        if len(report.loaded) > host.most_loaded:
            host.most_loaded, host.settled_memory = len(report.loaded), report.memory
        return not before or (before.address, before.loaded) != (report.address, report.loaded)

    def expire(self, now: float) -> list[Host]:
        """Forget the silent, and return the hosts that lost a replica."""
        self.gateways = {
            k: v for k, v in self.gateways.items() if now - v[0] < GATEWAY_LEASE_SECONDS
        }
        changed = []
        for host in self.hosts.values():
            heard = {
                k: r for k, r in host.replicas.items() if now - r.seen_at < REPLICA_LEASE_SECONDS
            }
            # With no other replica to turn to, a slow one is better than none.
            kept = heard or host.replicas
            kept = {k: r for k, r in kept.items() if r.address.node not in self.dead_nodes}
            if len(kept) < len(host.replicas):
                host.replicas = kept
                changed.append(host)
        return changed

    def renew_leases(self, now: float) -> None:
        """For when it was the watcher that was away."""
        self.gateways = {name: (now, report) for name, (_, report) in self.gateways.items()}
        for host in self.hosts.values():
            for replica in host.replicas.values():
                replica.seen_at = now

    def calls(self, instance: Instance) -> int:
        return sum(report.load.get(instance.id, 0) for _, report in self.gateways.values())

    def has_table(self, serial: int) -> bool:
        return all(report.serial >= serial for _, report in self.gateways.values())

    def is_idle(self, instance: Instance) -> bool:
        """Every gateway knows of the instance's present state, and has no call for it."""
        return self.has_table(instance.serial) and not self.calls(instance)

    def nodes_in_use(self) -> set[str]:
        return {r.address.node for host in self.hosts.values() for r in host.replicas.values()}
