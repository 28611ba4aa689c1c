"""Holds every model's state. Reports go in; hosts to run and a routing table come out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from serving.config.models import ModelConfig
from serving.config.settings import Settings
from serving.errors import Code, redact, unusable
from serving.lifecycle import capacity, decisions, explain, rollout, routes
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.journal import Journal
from serving.lifecycle.phases import Phases, recycle
from serving.lifecycle.reconcile import reconcile
from serving.lifecycle.record import Record
from serving.lifecycle.state import (
    Cluster,
    Host,
    Instance,
    Listing,
    Mishap,
    Model,
    Orders,
    Phase,
    ReplicaReport,
)
from serving.lifecycle.table import GatewayReport, Stuck, Table

MAX_ENDED = 20
_GATHER_SECONDS = 0.3  # For every gateway to report the calls that one crash took.


@dataclass
class Manager:
    settings: Settings
    fleet: Fleet
    models: dict[str, Model] = field(default_factory=dict)
    on_trial: set[str] = field(default_factory=set)  # Loaded for a reload that is not accepted yet.
    table: Table = field(default_factory=Table)
    journal: Journal = field(default_factory=Journal)
    stepped: set[str] = field(default_factory=set)  # The models that the last tick looked at.
    generation: int = 0  # Rises with changes that the routing table may not show.

    def configs(self) -> tuple[ModelConfig, ...]:
        return tuple(
            m.config for n, m in self.models.items() if not m.removed and n not in self.on_trial
        )

    def check(self, configs: Sequence[ModelConfig]) -> None:
        before = {config.name: config for config in self.configs()}
        for config in configs:
            if before.get(config.name, config).model_platform != config.model_platform:
                raise unusable(f"{config.name}: a model's platform cannot change. Use a new name.")
            if config.rollout and not self.settings.config.state_dir:
                raise unusable(
                    f"{config.name}: rollout needs --state_dir, so that its verdicts last."
                )

    def configure(
        self, configs: Sequence[ModelConfig], on_trial: Sequence[ModelConfig] = ()
    ) -> None:
        self.check([*configs, *on_trial])
        self.on_trial = {config.name for config in on_trial}
        wanted = {config.name: config for config in (*configs, *on_trial)}
        for name, config in wanted.items():
            options = self.settings.load_options(config)
            model = self.models.setdefault(name, Model(config, options))
            if model.config.base_path != config.base_path:
                model.record = None
            if model.removed or model.config.base_path != config.base_path:
                model.listing, model.failures = Listing(), {}
                self.journal.to_scan.add(name)
            model.config, model.options = config, options
        for name, model in self.models.items():
            model.removed = name not in wanted
        self.journal.to_step |= self.models.keys()

    def touch(self, name: str) -> None:
        self.journal.to_step.add(name)

    def hear_listing(
        self, name: str, base_path: str, listing: Listing, record: Record | None
    ) -> None:
        model = self.models.get(name)
        if not model or model.removed or model.config.base_path != base_path:
            return
        if model.listing.problem and not listing.problem:
            model.failures.clear()  # The outage may have caused them.
        for version in decisions.published_in_vain(model, listing):
            text = f"version {version} is back, and still rolled back. Promote it, or renumber it."
            self.journal.say_of_model(name, text, logging.WARNING)
        model.listing, model.record = listing, model.record or record
        self.touch(name)

    def hear_replica(self, report: ReplicaReport, now: float) -> None:
        host = self.fleet.hosts.get(report.host)
        if host is None:
            return
        changed = self.fleet.hear_replica(host, report, now)
        most = host.settled_memory + self.settings.config.shared_replica_growth_bytes
        if host.shared and host.most_loaded and report.memory > most and not host.closed:
            recycle(host, self.journal, "its memory has grown")
        for model, instance in self._held(host):
            if changed:
                instance.progress_at = now
                self.touch(model.config.name)
            if instance.id in report.loading | report.loaded and instance.began is None:
                instance.began = now
            instance.info = instance.info or report.infos.get(instance.id)
            for name in report.mixing.get(instance.id, frozenset()) - instance.mixing:
                instance.mixing |= {name}
                text = (
                    f"a batch of {name} differed from its calls run alone, so they are not joined"
                )
                self.journal.say_of_version(instance.spec, text, logging.WARNING)
                self.touch(model.config.name)
            if instance.id in report.crashed:
                self._phases(model, now).isolate(instance)
            elif instance.id in report.failures and not self._is_served(instance):
                self._phases(model, now).fail(instance, report.failures[instance.id])

    def orders(self, report: ReplicaReport, known: set[str]) -> Orders:
        """`known` has the instances that the replica has been told to load before."""
        host = self.fleet.hosts.get(report.host)
        if host is None:
            return Orders()
        return Orders(
            keep=set(host.specs),
            load={key: spec for key, spec in host.specs.items() if key not in known},
            describe={instance.id for _, instance in self._held(host) if not instance.info},
            replacing=any(each.loaded - known for each in host.replicas.values()),
        )

    def hear_cluster(self, seen: Cluster, now: float) -> None:
        fleet = self.fleet
        if seen.gpus != fleet.gpus:
            self.journal.to_step |= self.models.keys()
        for name in fleet.apps - seen.apps:
            fleet.gateways.pop(name, None)  # Or each drain would wait out its lease.
        fleet.apps, fleet.gpus, fleet.dead_nodes = seen.apps, seen.gpus, seen.dead_nodes
        for name in seen.crashed.keys() & fleet.hosts.keys():
            for model, instance in self._held(fleet.hosts[name]):
                if not fleet.holders(instance):
                    why = Mishap(Code.INTERNAL, seen.crashed[name])
                    self._phases(model, now).fail(instance, why)

    def hear_gateway(self, report: GatewayReport, now: float) -> None:
        before = self.fleet.gateways.get(report.name)
        self.fleet.gateways[report.name] = now, report
        stuck = {*report.stuck, *(before[1].stuck if before else ())}
        if not (stuck or report.evidence):
            return
        for model in self.models.values():
            for instance in filter(None, map(model.instances.get, stuck)):
                heard = [
                    each.stuck.get(instance.id, Stuck()) for _, each in self.fleet.gateways.values()
                ]
                self._phases(model, now).note_stuck_runs(instance, max(heard))
                self.touch(model.config.name)
            for (instance_id, stage), evidence in report.evidence.items():
                rollout.add_evidence(model, instance_id, stage, evidence)

    def hear_loss(self, instance_id: str, alone: bool, now: float) -> None:
        """A replica died during a call to an instance. `alone`: no other call was running."""
        for host in self.fleet.hosts.values():
            if host.shared and instance_id in host.specs:
                model = self.models[host.specs[instance_id].model]
                if alone:
                    return self._phases(model, now).isolate(model.instances[instance_id])
                host.suspects.add(instance_id)
                host.suspected_at = now

    def _blame(self, now: float) -> None:
        """A sole suspect moves out. Several are told apart as their calls are retried singly."""
        for host in list(self.fleet.hosts.values()):
            if host.suspects and now - host.suspected_at > _GATHER_SECONDS:
                suspects, host.suspects = host.suspects, set()
                if len(suspects) == 1:
                    self.hear_loss(suspects.pop(), True, now)

    def _is_served(self, instance: Instance) -> bool:
        return instance.phase is Phase.READY and bool(self.fleet.holders(instance))

    def _phases(self, model: Model, now: float) -> Phases:
        return Phases(model, self.fleet, self.journal, self.settings.config, now)

    def _held(self, host: Host) -> list[tuple[Model, Instance]]:
        models = {key: self.models[spec.model] for key, spec in host.specs.items()}
        return [(model, model.instances[key]) for key, model in models.items()]

    def tick(self, now: float) -> bool:
        """Returns whether the routing table changed."""
        self._blame(now)
        for host in self.fleet.expire(now):
            self.journal.to_step |= {spec.model for spec in host.specs.values()}
        names = self.journal.to_step | {
            name for name, model in self.models.items() if _is_moving(model, self.fleet)
        }
        self.generation += bool(self.journal.to_step or self.journal.to_save)
        self.journal.to_step, self.stepped = set(), names
        if not names and self.table.serial:
            return False
        versions = [max(len(m.aspired), 1) for m in self.models.values() if not m.removed]
        crowd, models = sum(versions), len(versions) or 1
        published = dict(self.table.models)
        for name in [name for name in self.models if name in names]:
            model = self.models[name]
            self._step(model, crowd, models, now)
            if name in self.on_trial:
                published.pop(name, None)
            else:
                published[name] = routes.model_routes(model, self.fleet, self.settings)
        ended = [name for name, m in self.models.items() if m.removed and not m.instances]
        for name in ended[:-MAX_ENDED]:
            del self.models[name]
            published.pop(name, None)
        ready = self.table.ready or not self.waiting_for()
        if self.table.serial and (ready, published) == (self.table.ready, self.table.models):
            return False
        self.table = Table(self.table.serial + 1, published, ready)
        return True

    def waiting_for(self) -> list[str]:
        return [
            config.name for config in self.configs() if self.models[config.name].default is None
        ]

    def _step(self, model: Model, crowd: int, models: int, now: float) -> None:
        phases = self._phases(model, now)
        for instance in list(model.instances.values()):
            phases.advance(instance)
        for instance in model.instances.values():
            host = self.fleet.hosts.get(instance.host or "")
            instance.stale |= bool(host and host.closed)
        if model.record or model.removed:
            record = model.record or Record(0)
            self._plan(model, record, crowd, now)
            if not model.removed and self._judge(model, record, now):
                self._plan(model, record, crowd, now)
        else:
            model.serving = {v: i for v, i in model.serving.items() if i.phase is Phase.READY}
        capacity.adjust(model, self.fleet, self.settings.config, models, now)
        warnings = () if model.removed else tuple(explain.warnings(model, self.fleet, now))
        for text in warnings:
            if text not in model.warnings:
                self.journal.say_of_model(model.config.name, redact(text), logging.WARNING)
        model.warnings = warnings

    def _judge(self, model: Model, record: Record, now: float) -> bool:
        """Returns whether the record changed."""
        last = record.history[-1:]
        decisions.expire(model, record, now)
        warm = bool(model.candidate and self.fleet.is_idle(model.candidate))
        rollout.advance(model, record, warm, now)
        if record.history[-1:] == last:
            return False
        for event in record.history:
            if event.at == now and [event] != last:
                text = f"{event.what}: {event.why}" if event.why else event.what
                self.journal.say_of_model(model.config.name, text)
        self.journal.to_save.add(model.config.name)
        if model.candidate:
            model.candidate.serial = self.table.serial + 1
        return True

    def _plan(self, model: Model, record: Record, crowd: int, now: float) -> None:
        plan, phases = reconcile(model, record, now), self._phases(model, now)
        for instance in plan.unload:
            phases.unload(instance, self.table.serial + 1)
        for spec in plan.load:
            phases.start(spec, max(crowd, len(plan.aspired)))
        for version, instance in plan.serving.items():
            if model.serving.get(version) is not instance:
                self.journal.say_of_version(instance.spec, "available")
        gone = [version for version in model.serving if version not in plan.serving]
        model.ended = [*(v for v in model.ended if v not in gone), *gone][-MAX_ENDED:]
        if set(plan.aspired) - set(model.aspired) - model.listing.found.keys():
            self.journal.to_scan.add(model.config.name)
        model.failures = {v: f for v, f in model.failures.items() if v in model.listing.folders}
        model.aspired, model.serving, model.default = plan.aspired, plan.serving, plan.default
        model.labels, model.candidate = plan.labels, plan.candidate

    def interest(self, name: str) -> frozenset[int]:
        """The versions whose files the poller should look into."""
        model = self.models[name]
        rejected = model.record.rejected if model.record else {}
        above = {version for version in rejected if version > (model.default or 0)}
        return frozenset({*model.aspired, *model.serving, *above})


def _is_moving(model: Model, fleet: Fleet) -> bool:
    """Whether time alone can change what should happen to a model."""
    config = model.config
    settled = all(each.phase is Phase.READY for each in model.instances.values())
    retrying = any(failure.retry_at is not None for failure in model.failures.values())
    short = any(
        each.host and len(fleet.holders(each)) < each.replicas for each in model.serving.values()
    )
    return not settled or (
        not model.removed and bool(retrying or short or config.rollout or config.replicas)
    )
