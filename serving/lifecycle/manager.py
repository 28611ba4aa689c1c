"""Holds every model's state. Reports go in; hosts to run and a routing table come out."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from serving.config.models import ModelConfig
from serving.config.settings import Settings
from serving.errors import Code, redact, unusable
from serving.lifecycle import capacity, decisions, explain, rollout, routes
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.reconcile import reconcile
from serving.lifecycle.record import Evidence, Record
from serving.lifecycle.state import (
    Failure,
    Host,
    Instance,
    Listing,
    Model,
    Orders,
    Phase,
    ReplicaReport,
    Spec,
)
from serving.lifecycle.table import GatewayReport, Table

MAX_DRAIN_SECONDS = 600.0
MAX_ENDED = 20
# With more suspects than this for one crash, only a second crash moves one out.
FEW_SUSPECTS = 3


class Line(NamedTuple):
    level: int
    text: str
    fields: dict[str, object]


@dataclass
class Manager:
    settings: Settings
    fleet: Fleet
    models: dict[str, Model] = field(default_factory=dict)
    on_trial: set[str] = field(default_factory=set)  # Loaded for a reload that is not accepted yet.
    table: Table = field(default_factory=Table)
    loads: Counter[tuple[str, str]] = field(default_factory=Counter)  # By path and outcome.
    load_micros: Counter[str] = field(default_factory=Counter)
    # Work for the caller, who empties them.
    lines: list[Line] = field(default_factory=list)
    to_scan: set[str] = field(default_factory=set)
    to_save: set[str] = field(default_factory=set)
    stepped: set[str] = field(default_factory=set)  # The models that the last tick looked at.
    generation: int = 0  # Rises with changes that the routing table may not show.
    _dirty: set[str] = field(default_factory=set)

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
                self.to_scan.add(name)
            model.config, model.options = config, options
        for name, model in self.models.items():
            model.removed = name not in wanted
        self._dirty |= self.models.keys()

    def touch(self, name: str) -> None:
        self._dirty.add(name)

    def hear_listing(
        self, name: str, base_path: str, listing: Listing, record: Record | None
    ) -> None:
        model = self.models.get(name)
        if not model or model.removed or model.config.base_path != base_path:
            return
        if model.listing.problem and not listing.problem:
            model.failures.clear()  # The outage may have caused them.
        model.listing, model.record = listing, model.record or record
        self.touch(name)

    def hear_replica(self, report: ReplicaReport, now: float) -> None:
        host = self.fleet.hosts.get(report.host)
        if host is None:
            return
        changed = self.fleet.hear_replica(host, report, now)
        grown = (
            report.memory - host.settled_memory > self.settings.config.shared_replica_growth_bytes
        )
        if host.shared and host.most_loaded and grown and not host.closed:
            self._recycle(host, "its memory has grown")
        for model, instance in self._held(host):
            if changed:
                instance.progress_at = now
                self.touch(model.config.name)
            if instance.id in report.loading | report.loaded and instance.began is None:
                instance.began = now
            instance.info = instance.info or report.infos.get(instance.id)
            if instance.id in report.crashed:
                self._isolate(model, instance, now)
            elif instance.id in report.failures and (
                instance.phase is not Phase.READY or not self.fleet.holders(instance)
            ):
                self.fail(model, instance, *report.failures[instance.id], now)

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

    def hear_cluster(
        self, apps: set[str], crashed: dict[str, str], gpus: tuple[int, ...], now: float
    ) -> None:
        """`crashed` has the hosts that Serve gave up on starting, and why."""
        if gpus != self.fleet.gpus:
            self._dirty |= self.models.keys()
        self.fleet.apps, self.fleet.gpus = apps, gpus
        for name in crashed.keys() & self.fleet.hosts.keys():
            for model, instance in self._held(self.fleet.hosts[name]):
                if not self.fleet.holders(instance):
                    self.fail(model, instance, Code.INTERNAL, crashed[name], now)

    def hear_gateway(self, report: GatewayReport, now: float) -> None:
        self.fleet.gateways[report.name] = now, report
        if not (report.lost or report.evidence):
            return
        for model in self.models.values():
            for instance in list(model.instances.values()):
                host = self.fleet.hosts.get(instance.host or "")
                if instance.id in report.lost and host and host.shared:
                    instance.strikes += 1
                    if len(report.lost) <= FEW_SUSPECTS or instance.strikes > 1:
                        self._isolate(model, instance, now)
            trial = model.record and model.record.trial
            for (instance_id, stage), evidence in report.evidence.items():
                if (
                    trial
                    and model.candidate
                    and (instance_id, stage) == (model.candidate.id, trial.stage)
                ):
                    trial.evidence[-1].add(evidence)
                elif model.config.shadow and instance_id in model.instances:
                    if not model.shadowed or model.shadowed[0] != instance_id:
                        model.shadowed = instance_id, Evidence()
                    model.shadowed[1].add(evidence)

    def _held(self, host: Host) -> list[tuple[Model, Instance]]:
        models = {key: self.models[spec.model] for key, spec in host.specs.items()}
        return [(model, model.instances[key]) for key, model in models.items()]

    def _recycle(self, host: Host, why: str) -> None:
        host.closed = True
        self.lines.append(Line(logging.WARNING, f"Replacing a shared replica: {why}", {}))
        for model, instance in self._held(host):
            instance.stale = True
            self.touch(model.config.name)

    def _isolate(self, model: Model, instance: Instance, now: float) -> None:
        if instance.spec.version not in model.isolated:
            self.say(
                instance.spec,
                "may have crashed a shared replica, and moves to its own",
                logging.WARNING,
            )
        model.isolated.add(instance.spec.version)
        instance.stale = True
        if instance.phase in (Phase.LOADING, Phase.LOADED):
            self._stop(instance, now)
        self.touch(model.config.name)

    def say(self, spec: Spec, text: str, level: int = logging.INFO) -> None:
        fields = {"model": spec.model, "version": spec.version}
        self.lines.append(Line(level, f"{spec.model} version {spec.version}: {text}", fields))

    def fail(self, model: Model, instance: Instance, code: Code, message: str, now: float) -> None:
        if instance.phase in (Phase.DRAINING, Phase.STOPPING):
            return
        spec, config = instance.spec, self.settings.config
        before = model.failures.get(spec.version)
        count = before.count + 1 if before and before.spec == spec else 1
        wait = config.load_retry_interval_micros / 1e6
        retry_at = now + wait if count <= config.max_num_load_retries else None
        model.failures[spec.version] = Failure(spec, code, message, count, retry_at)
        self.loads[explain.path(spec), "fail"] += 1
        then = (
            "It loads again when its files change."
            if retry_at is None
            else f"Next try in {wait:g} s."
        )
        self.say(spec, f"failed to load: {message} {then}", logging.ERROR)
        self._stop(instance, now)
        self.touch(spec.model)
        self.to_scan.add(spec.model)

    def _stop(self, instance: Instance, now: float) -> None:
        instance.phase, instance.since = Phase.STOPPING, now
        self.fleet.release(instance)

    def tick(self, now: float) -> bool:
        """Returns whether the routing table changed."""
        for host in self.fleet.expire(now):
            self._dirty |= {spec.model for spec in host.specs.values()}
        names = self._dirty | {
            name for name, model in self.models.items() if _is_moving(model, self.fleet)
        }
        self.generation += bool(self._dirty or self.to_save)
        self._dirty, self.stepped = set(), names
        if not names and self.table.serial:
            return False
        crowd = [max(len(m.aspired), 1) for m in self.models.values() if not m.removed]
        versions, models = sum(crowd), len(crowd) or 1
        published = dict(self.table.models)
        for name in [name for name in self.models if name in names]:
            model = self.models[name]
            self._step(model, versions, models, now)
            if name in self.on_trial:
                published.pop(name, None)
            else:
                published[name] = routes.model_routes(model, self.fleet, self.settings)
        for name in [name for name, m in self.models.items() if m.removed and not m.instances][
            :-MAX_ENDED
        ]:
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
        for instance in list(model.instances.values()):
            self._move(model, instance, now)
        if model.record or model.removed:
            record = model.record or Record(0)
            last = record.history[-1:]
            self._plan(model, record, crowd, now)
            if not model.removed:
                decisions.expire(model.config, record, now)
                warm = bool(model.candidate and self.fleet.is_idle(model.candidate))
                rollout.advance(model, record, warm, now)
            if record.history[-1:] != last:
                fresh = [e for e in record.history if e.at == now and [e] != last]
                for event in fresh:
                    text = (
                        f"{model.config.name}: {event.what}{f': {event.why}' if event.why else ''}"
                    )
                    self.lines.append(Line(logging.INFO, text, {"model": model.config.name}))
                self.to_save.add(model.config.name)
                if model.candidate:
                    model.candidate.serial = self.table.serial + 1
                self._plan(model, record, crowd, now)
        else:
            model.serving = {
                v: each for v, each in model.serving.items() if each.phase is Phase.READY
            }
        capacity.adjust(model, self.fleet, self.settings.config, models, now)
        warnings = () if model.removed else tuple(explain.warnings(model, self.fleet, now))
        for text in warnings:
            if text not in model.warnings:
                name = model.config.name
                self.lines.append(Line(logging.WARNING, redact(f"{name}: {text}"), {"model": name}))
        model.warnings = warnings

    def _move(self, model: Model, instance: Instance, now: float) -> None:
        """Take one instance to its next phase, if it is due."""
        spec, timeout = instance.spec, self.settings.config.load_timeout_seconds
        if instance.phase is Phase.LOADING:
            if instance.info and capacity.is_warm_enough(model, instance, self.fleet, now):
                instance.phase, instance.since = Phase.LOADED, now
                self.to_scan.add(spec.model)
                took = instance.info.load_seconds + instance.info.warmup_seconds
                self.say(
                    spec, "; ".join(filter(None, (f"warm after {took:.1f} s", instance.info.note)))
                )
            elif instance.began is not None and now - instance.began > timeout:
                host = self.fleet.hosts[instance.host or ""]
                if host.shared:
                    model.isolated.add(spec.version)
                    self._recycle(host, "a load in it never ended")
                message = f"It was still loading after {timeout:g} s (--load_timeout_seconds)."
                self.fail(model, instance, Code.DEADLINE_EXCEEDED, message, now)
        elif instance.phase is Phase.LOADED:
            if model.listing.checked_at >= instance.since and spec == model.spec(spec.version):
                assert instance.info
                instance.phase, instance.since, instance.busy_at = Phase.READY, now, now
                model.failures.pop(spec.version, None)
                self.loads[explain.path(spec), "success"] += 1
                self.load_micros[explain.path(spec)] += round(instance.info.load_seconds * 1e6)
        elif instance.phase is Phase.DRAINING:
            if self.fleet.is_idle(instance) or now - instance.since > MAX_DRAIN_SECONDS:
                self._stop(instance, now)
        elif instance.phase is Phase.STOPPING and self.fleet.is_gone(instance):
            del model.instances[instance.id]
            if spec.version in model.ended and spec.version not in model.serving:
                self.say(spec, "unloaded")

    def _plan(self, model: Model, record: Record, crowd: int, now: float) -> None:
        plan = reconcile(model, record, now)
        for instance in plan.unload:
            if instance.phase is Phase.READY:
                instance.phase, instance.since = Phase.DRAINING, now
                instance.serial = self.table.serial + 1
            else:
                self._stop(instance, now)
        for spec in plan.load:
            instance = Instance(self.fleet.new_name("load"), spec, now, progress_at=now)
            model.instances[instance.id] = instance
            capacity.start(
                model, instance, self.fleet, self.settings.config, max(crowd, len(plan.aspired))
            )
            self.say(spec, f"loading from {explain.path(spec)}")
        for version, instance in plan.serving.items():
            if model.serving.get(version) is not instance:
                self.say(instance.spec, "available")
        gone = [version for version in model.serving if version not in plan.serving]
        model.ended = [*(v for v in model.ended if v not in gone), *gone][-MAX_ENDED:]
        if set(plan.aspired) - set(model.aspired) - model.listing.found.keys():
            self.to_scan.add(model.config.name)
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
