"""The hosts that should exist, and what their replicas and the gateways have reported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from serving.config.server import ServerConfig
from serving.core.reports import GatewayReport, Orders, ReplicaReport, Stuck
from serving.core.specs import Info, LoadError, Reservation, Spec
from serving.errors import Code
from serving.lifecycle import placement
from serving.lifecycle.effects import Placement
from serving.lifecycle.state import Running

# A replica that has not checked in for this long is routed around.
REPLICA_LEASE_SECONDS = 9.0
GATEWAY_LEASE_SECONDS = 15.0
_BLOAT_BYTES = 128 << 20  # What a shared replica may keep of the versions that have left it.


@dataclass(frozen=True)
class Cluster:
    """What Ray and Serve say of it."""

    apps: frozenset[str] = frozenset()  # What Serve runs now, wanted or not.
    crashed: dict[str, str] = field(default_factory=dict)  # Apps that cannot start, and why.
    gpus: tuple[int, ...] = ()  # On each node.
    dead_nodes: frozenset[str] = frozenset()
    memory: int = 0  # Of all nodes.


@dataclass
class Host:
    """A Serve deployment: one instance's own, or one that small versions share."""

    name: str
    release: str
    shared: bool
    resources: Reservation = field(default_factory=Reservation)
    spread_gpus: bool = False
    most_per_node: int | None = None
    stateful: bool = False
    gently: bool = False  # Something was serving when it was placed, so it loads at low priority.
    count: int = 1
    specs: dict[str, Spec] = field(default_factory=dict)
    replicas: dict[str, tuple[float, ReplicaReport]] = field(default_factory=dict)
    closed: bool = False  # Takes no more versions.
    suspects: set[str] = field(default_factory=set)  # Instances that had calls when it died.
    call_blamed: bool = False  # It died during a call that ran alone.
    most_loaded: int = 0
    settled_memory: int = 0  # Its memory when it first held that many.
    on_demand: bool = False  # Its versions come and go, apart from those that stay.
    revision: int = 0  # Rises whenever `specs` changes.
    first_memory: int = 0  # When it first held a version.
    departed_bytes: int = 0  # The footprints of those that have left it.

    def reports(self) -> list[ReplicaReport]:
        return [report for _, report in self.replicas.values()]


@dataclass
class Tenant:
    """An instance that has been placed."""

    host: str  # The last one, also after its release.
    progress_at: float
    began_at: float | None = None
    info: Info | None = None
    culprit: bool = False


@dataclass
class Fleet:
    """Methods that hear something return the names of the models that it is news for."""

    prefix: str
    release: str = ""
    cluster: Cluster = field(default_factory=Cluster)
    hosts: dict[str, Host] = field(default_factory=dict)
    tenants: dict[str, dict[str, Tenant]] = field(default_factory=dict)  # By model and instance.
    gateways: dict[str, tuple[float, GatewayReport]] = field(default_factory=dict)
    issued: int = 0

    def place(
        self, model: str, wanted: Sequence[Placement], config: ServerConfig, now: float
    ) -> None:
        tenants, by_id = (
            self.tenants.setdefault(model, {}),
            {each.instance: each for each in wanted},
        )
        for key, tenant in tenants.items():
            host = self._host_of(key, tenant)
            if host and (key not in by_id or by_id[key].shared != host.shared):
                host.departed_bytes += placement.footprint(host.specs.pop(key), True)
                host.revision += 1
                if not host.specs and not self._is_kept_empty(host):
                    del self.hosts[host.name]
        for key, each in by_id.items():
            if not (host := self._host_of(key, tenants.get(key))):
                host = (
                    self._shared_host(each, config) if each.shared else self._own_host(each, config)
                )
                self.hosts[host.name], host.specs[key] = host, each.spec
                tenants[key], host.revision = Tenant(host.name, now), host.revision + 1
            if each.replicas > host.count:
                tenants[key].progress_at = now
            host.count = each.replicas

    def _is_kept_empty(self, host: Host) -> bool:
        """One is, so that the next model to load on demand need not wait for a process."""
        is_open = (
            host.shared and host.on_demand and not host.closed and host.release == self.release
        )
        return is_open and all(each.specs or each is host for each in self.hosts.values())

    def forget(self, model: str, but: set[str]) -> None:
        self.tenants[model] = {k: t for k, t in self.tenants.get(model, {}).items() if k in but}
        if not but:
            del self.tenants[model]

    def _host_of(self, instance: str, tenant: Tenant | None) -> Host | None:
        host = self.hosts.get(tenant.host) if tenant else None
        return host if host and instance in host.specs else None

    def _new_name(self, kind: str) -> str:
        self.issued += 1
        return f"{self.prefix}-{kind}-{self.issued}"

    def _shared_host(self, wanted: Placement, config: ServerConfig) -> Host:
        spec = wanted.spec
        gpu = placement.reserve(spec, config, sum(self.cluster.gpus))[1]
        for host in self.hosts.values():
            is_open = host.shared and not host.closed and host.release == self.release
            if (
                is_open
                and (host.spread_gpus, host.on_demand) == (gpu, wanted.on_demand)
                and all(each.platform == spec.platform for each in host.specs.values())
                and placement.has_room(host.specs.values(), spec)
            ):
                return host
        resources = Reservation(gpus=placement.AUTOMATIC_GPU_SHARE if gpu else None)
        return Host(
            self._new_name("shared"),
            self.release,
            True,
            resources,
            spread_gpus=gpu,
            on_demand=wanted.on_demand,
        )

    def _own_host(self, wanted: Placement, config: ServerConfig) -> Host:
        spec, gpus = wanted.spec, self.cluster.gpus
        model = "".join(c if c.isascii() and c.isalnum() else "_" for c in spec.model[:40])
        resources, spread = placement.reserve(spec, config, sum(gpus))
        reports = (each for host in self.hosts.values() for each in host.reports())
        return Host(
            name=self._new_name(f"{model}-v{spec.version}"),
            release=self.release,
            shared=False,
            resources=resources,
            spread_gpus=spread,
            # Ray would crowd the small shares onto one node.
            most_per_node=max(gpus, default=0) or None if spread and wanted.one_per_gpu else None,
            stateful=spec.traits.stateful is not False,
            gently=not wanted.urgent and any(report.loaded for report in reports),
        )

    def observe(self, model: str) -> dict[str, Running]:
        return {k: self._running(k, tenant) for k, tenant in self.tenants.get(model, {}).items()}

    def _running(self, key: str, tenant: Tenant) -> Running:
        gateways = [report for _, report in self.gateways.values()]
        calls, last = sum(each.load.get(key, 0) for each in gateways), self.hosts.get(tenant.host)
        holders = [each for each in last.reports() if key in each.loaded] if last else []
        if not (host := self._host_of(key, tenant)):
            gone = not holders if last else tenant.host not in self.cluster.apps
            return Running(gone=gone, calls=calls)
        error = next((each.failures[key] for each in host.reports() if key in each.failures), None)
        if not (error or holders) and host.name in self.cluster.crashed:
            error = LoadError(Code.INTERNAL, self.cluster.crashed[host.name], passing=True)
        return Running(
            host=host.name,
            holders=tuple(each.address for each in holders),
            wanted_replicas=host.count,
            started_replicas=len(host.replicas),
            reservation=host.resources,
            spread_gpus=host.spread_gpus,
            most_per_node=host.most_per_node,
            closed=host.closed,
            outdated=host.release != self.release,
            gone=False,
            memory=sum(each.memory for each in holders),
            neighbours=len(host.specs) - 1,
            began_at=tenant.began_at,
            progress_at=tenant.progress_at,
            info=tenant.info,
            error=error,
            culprit=tenant.culprit,
            mixing=frozenset().union(*[each.mixing.get(key, ()) for each in holders]),
            calls=calls,
            room=min((each.room for each in holders), default=0),
            stuck=max((each.stuck.get(key, Stuck()) for each in gateways), default=Stuck()),
        )

    def _tenants(self, host: Host) -> dict[str, Tenant]:
        return {key: self.tenants[spec.model][key] for key, spec in host.specs.items()}

    def hear_replica(self, report: ReplicaReport, now: float) -> set[str]:
        if not (host := self.hosts.get(report.host)):
            return set()
        name, node = report.address.replica, report.address.node
        before = host.replicas.get(name)
        if before is None and host.shared:
            # The last one has died, unless Serve is moving the host off a node that drains.
            host.replicas = {k: v for k, v in host.replicas.items() if v[1].address.node != node}
            host.most_loaded = host.first_memory = host.departed_bytes = 0
            self._find_culprits(host, report)
        host.suspects, host.call_blamed = set(), False  # A later crash has its own.
        kept = replace(report, infos={}, lines=(), known=frozenset())
        host.replicas[name] = now, kept
        if len(report.loaded) > host.most_loaded:
            host.most_loaded, host.settled_memory = len(report.loaded), report.memory
        described = report.infos and self.orders(report).describe & report.infos.keys()
        if before and replace(before[1], memory=report.memory) == kept and not described:
            return set()
        host.first_memory = host.first_memory or report.memory * bool(report.loaded)
        concerned = _concerned(before and before[1], kept, host) | report.infos.keys()
        for key in concerned & host.specs.keys():
            tenant = self.tenants[host.specs[key].model][key]
            tenant.progress_at, tenant.info = now, tenant.info or report.infos.get(key)
            if tenant.began_at is None and (key in report.loading or key in report.loaded):
                tenant.began_at = now
        return {host.specs[key].model for key in concerned & host.specs.keys()}

    def _find_culprits(self, host: Host, successor: ReplicaReport) -> None:
        """Mark the versions whose load or call may have crashed a shared host's last replica."""
        for key, tenant in self._tenants(host).items():
            # Calls are tried again while neighbours, which have loaded well before, load again.
            tenant.culprit |= key in successor.crashed and not (host.call_blamed and tenant.info)
        # Several suspects are told apart as their calls are tried again, one at a time.
        if successor.faulted and not successor.crashed and len(host.suspects) == 1:
            self.hear_loss(host.suspects.pop(), alone=True)

    def orders(self, report: ReplicaReport) -> Orders:
        if not (host := self.hosts.get(report.host)):
            return Orders()
        tenants = self._tenants(host)
        # A culprit moves out at the next tick, and must not crash this replica before that.
        unknown = (key for key in host.specs if not (key in report.known or tenants[key].culprit))
        return Orders(
            keep=frozenset(host.specs),
            load={key: host.specs[key] for key in unknown},
            describe=frozenset(key for key, each in tenants.items() if not each.info),
            revision=host.revision,
            replacing=any(each.loaded - report.known for each in host.reports()),
        )

    def has_grown(self, report: ReplicaReport, limit: int) -> bool:
        host = self.hosts.get(report.host)
        if not (host and host.shared and host.most_loaded) or host.closed:
            return False
        if host.departed_bytes > _BLOAT_BYTES and not report.loading:
            held = sum(placement.footprint(each, True) for each in host.specs.values())
            if (
                report.loaded <= host.specs.keys()
                and report.memory > host.first_memory + 2 * held + _BLOAT_BYTES
            ):
                return True
        return report.memory > host.settled_memory + limit

    def close(self, name: str) -> set[str]:
        """Have a shared host's versions move off it."""
        if not (host := self.hosts.get(name)):
            return set()
        host.closed = True
        if not host.specs:
            del self.hosts[name]
        return _models(host)

    def hear_gateway(self, report: GatewayReport, now: float) -> set[str]:
        before = self.gateways.get(report.name)
        self.gateways[report.name] = now, report
        stuck = {*report.stuck, *(before[1].stuck if before else ())}
        return (
            {name for name, each in self.tenants.items() if stuck & each.keys()} if stuck else set()
        )

    def hear_loss(self, instance: str, alone: bool) -> set[str]:
        """A replica died during a call to an instance. `alone`: no other call was running."""
        for host in self.hosts.values():
            if host.shared and instance in host.specs:
                if alone:
                    self._tenants(host)[instance].culprit = host.call_blamed = True
                    return {host.specs[instance].model}
                host.suspects.add(instance)
        return set()

    def hear_cluster(self, seen: Cluster) -> set[str]:
        before, self.cluster = self.cluster, seen
        for name in before.apps - seen.apps:
            self.gateways.pop(name, None)  # Or each drain would wait out its lease.
        if seen.gpus != before.gpus:
            return set(self.tenants)
        return set().union(*[_models(self.hosts[n]) for n in seen.crashed if n in self.hosts])

    def expire(self, now: float) -> set[str]:
        """Forget the gateways and replicas that have gone silent."""
        self.gateways = {
            k: v for k, v in self.gateways.items() if now - v[0] < GATEWAY_LEASE_SECONDS
        }
        self.hosts = {n: h for n, h in self.hosts.items() if h.specs or h.release == self.release}
        news = set()
        for host in self.hosts.values():
            heard = {k: v for k, v in host.replicas.items() if now - v[0] < REPLICA_LEASE_SECONDS}
            # With no other replica to turn to, a slow one is better than none.
            kept = heard or host.replicas
            kept = {
                k: v for k, v in kept.items() if v[1].address.node not in self.cluster.dead_nodes
            }
            if len(kept) < len(host.replicas):
                host.replicas = kept
                news |= _models(host)
        return news

    def renew_leases(self, now: float) -> None:
        """For when it was the watcher that was away."""
        self.gateways = {name: (now, report) for name, (_, report) in self.gateways.items()}
        for host in self.hosts.values():
            host.replicas = {name: (now, report) for name, (_, report) in host.replicas.items()}

    def gateway_serial(self) -> float:
        """Every gateway has this routing table, or a later one."""
        return min((report.serial for _, report in self.gateways.values()), default=math.inf)

    def nodes_in_use(self) -> set[str]:
        return {each.address.node for host in self.hosts.values() for each in host.reports()}


def _concerned(before: ReplicaReport | None, report: ReplicaReport, host: Host) -> set[str]:
    """The instances for which a report may be news."""
    if not (before and host.shared) or (before.address, before.mixing) != (
        report.address,
        report.mixing,
    ):
        return set(host.specs)
    changed = (before.loading ^ report.loading) | (before.loaded ^ report.loaded)
    return {*changed, *report.failures, *before.failures}


def _models(host: Host) -> set[str]:
    return {spec.model for spec in host.specs.values()}
