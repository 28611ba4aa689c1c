"""Steps each model when there is news for it, carries out the effects, and builds the table."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from serving.config.models import ModelConfig
from serving.config.settings import Settings
from serving.core.evidence import Evidence
from serving.core.record import Edit, Record
from serving.core.reports import GatewayReport, News, Orders, ReplicaReport
from serving.core.routes import Table
from serving.core.specs import Listing, Spec
from serving.errors import describe, redact, unusable
from serving.lifecycle import capacity, explain, parts, routes, shards
from serving.lifecycle.effects import CountLoad, EditRecord, Effect, Log, Place, Recycle, Scan
from serving.lifecycle.fleet import Cluster, Fleet
from serving.lifecycle.journal import Journal
from serving.lifecycle.records import RecordDraft
from serving.lifecycle.state import Desired, Model, Observed, Parts, Phase, Status, Surroundings
from serving.lifecycle.step import MAX_ENDED, step

_AFTER_ERROR_SECONDS = 5.0
_NO_PARTS = Parts()


@dataclass
class Entry:
    """One model. `step` alone writes its status, and its poller alone its listing."""

    desired: Desired
    status: Status = field(default_factory=Status)
    listing: Listing = field(default_factory=Listing)
    record: RecordDraft | None = None
    evidence: tuple[tuple[str, int], Evidence] | None = None  # With its instance and stage.
    warnings: tuple[str, ...] = ()  # Those that have been logged.

    def is_configured(self) -> bool:
        return not (self.desired.removed or self.desired.shard_of)

    def has_parts(self) -> bool:
        found = [each.traits for each in self.listing.found.values()]
        live = [each.spec.traits for each in self.status.instances.values()]
        return self.desired.options.fans_out or any(each.uses for each in (*found, *live))


def check(settings: Settings, configs: Iterable[ModelConfig]) -> None:
    for config in configs:
        if config.rollout and not settings.config.state_dir:
            raise unusable(f"{config.name}: rollout needs --state_dir, so that its verdicts last.")


class Controller:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.settings, self.fleet = settings, fleet
        self.entries: dict[str, Entry] = {}
        self.hidden: set[str] = set()  # Loaded for a reload that is not accepted yet.
        self.table, self.journal = Table(), Journal()
        self.generation = 0  # Rises with each change that a snapshot would show.
        self.steps = 0
        self.on_touch: Callable[[], object] = lambda: None
        self._due: dict[str, float] = {}
        self._around = Surroundings()
        self._parts: dict[str, Parts] = {}
        self._reconfigured = True

    def configs(self) -> tuple[ModelConfig, ...]:
        shown = (each for name, each in self.entries.items() if name not in self.hidden)
        return tuple(each.desired.config for each in shown if each.is_configured())

    def check(self, configs: Sequence[ModelConfig]) -> None:
        check(self.settings, configs)
        before = {config.name: config for config in self.configs()}
        for config in configs:
            if before.get(config.name, config).model_platform != config.model_platform:
                raise unusable(f"{config.name}: a model's platform cannot change. Use a new name.")
        removed = before.keys() - {config.name for config in configs}
        for name in self._parts.keys() & before.keys() - removed if removed else ():
            for instance in self.entries[name].status.instances.values():
                if used := removed.intersection(use.name for use in instance.spec.traits.uses):
                    raise unusable(f"{min(used)} cannot be removed while {name} uses it.")

    def configure(self, configs: Sequence[ModelConfig], hidden: Sequence[ModelConfig] = ()) -> None:
        self.check([*configs, *hidden])
        self.hidden = {config.name for config in hidden}
        wanted = {config.name: config for config in (*configs, *hidden)}
        for name, config in wanted.items():
            desired = Desired(config, self.settings.load_options(config), self.settings.config)
            entry = self.entries.setdefault(name, Entry(desired))
            moved = entry.desired.config.base_path != config.base_path
            if moved or entry.desired.removed:
                entry.listing, entry.record = Listing(), None if moved else entry.record
                self.journal.to_scan.add(name)
            entry.desired = desired
        for name in self.entries.keys() - wanted.keys():
            if not (entry := self.entries[name]).desired.shard_of:
                entry.desired = replace(entry.desired, removed=True)
        self._reconfigured = True
        self.hear(set(self.entries))

    def touch(self, names: Iterable[str]) -> None:
        """Have these models stepped at the next tick."""
        if due := dict.fromkeys(names, 0.0):
            self._due |= due
            self.on_touch()

    def model(self, name: str) -> Model:
        entry = self.entries[name]
        trying, (key, evidence) = entry.status.trying, entry.evidence or (None, Evidence())
        observed = Observed(
            status=entry.status,
            listing=entry.listing,
            record=entry.record.current if entry.record else None,
            running=self.fleet.observe(name),
            evidence=evidence if trying and key == (trying.instance, trying.stage) else Evidence(),
            around=self._around,
            parts=self._parts.get(name, _NO_PARTS),
        )
        return Model(entry.desired, observed)

    def hear_listing(
        self, name: str, base_path: str, listing: Listing, record: Record | None
    ) -> None:
        entry = self.entries.get(name)
        if not entry or entry.desired.removed or entry.desired.config.base_path != base_path:
            return
        for text in explain.returned_versions(self.model(name), listing):
            self.journal.say_of_model(name, text, logging.WARNING)
        entry.listing = listing
        if record:
            entry.record = entry.record or RecordDraft(record)
            entry.record.hear(record)
        self.touch([name])

    def hear_replica(self, report: ReplicaReport, now: float) -> Orders:
        self.journal.lines += report.lines
        self.hear(self.fleet.hear_replica(report, now))
        if self.fleet.has_grown(report, self.settings.config.shared_replica_growth_bytes):
            self._recycle(Recycle(report.host, "its memory has grown"))
        return self.fleet.orders(report)

    def hear_gateway(self, report: GatewayReport, now: float) -> News:
        """Returns its news, unless that has been heard before."""
        before, news = self.fleet.gateways.get(report.name), report.news
        self.touch(self.fleet.hear_gateway(replace(report, news=News(news.id)), now))
        if not before or (before[1].serial, *before[1].load) != (report.serial, *report.load):
            self.touch(self._due)
        if before and news.id and before[1].news.id == news.id:
            return News()
        for entry in self.entries.values() if news.evidence else ():
            trying = entry.status.trying
            if trying and (key := (trying.instance, trying.stage)) in news.evidence:
                if not entry.evidence or entry.evidence[0] != key:
                    entry.evidence = key, Evidence()
                entry.evidence[1].add(news.evidence[key])
        return news

    def hear_loss(self, instance: str, alone: bool) -> None:
        self.hear(self.fleet.hear_loss(instance, alone))

    def hear_cluster(self, seen: Cluster) -> None:
        if seen.apps != self.fleet.cluster.apps:
            self.touch(self._due)
        self.hear(self.fleet.hear_cluster(seen))

    def hear(self, names: set[str]) -> None:
        """These models have news that a snapshot would show."""
        self.generation += bool(names)
        self.touch(names)

    def edit_record(self, name: str, edit: Edit) -> bool:
        """Takes effect at once, and is saved later. Returns whether it changed anything."""
        draft = self.entries[name].record
        assert draft
        last = draft.current.history[-1:]
        if not draft.edit(edit):
            return False
        if draft.current.history[-1:] != last:
            self.journal.say_event(name, draft.current.history[-1])
        self.journal.to_save.add(name)
        self.hear({name})
        return True

    def tick(self, now: float) -> set[str]:
        """Step the models that are due, and return their names."""
        self.hear(self.fleet.expire(now))
        if not (self._reconfigured or any(at <= now for at in self._due.values())):
            return set()
        self._reconfigured = False
        self._survey_parts()
        due = [name for name, at in self._due.items() if at <= now and name in self.entries]
        self._survey()
        published = dict(self.table.models)
        for name in due:
            try:
                self._step(name, now)
                model = self.model(name)
                self._warn(name, explain.warnings(model, now) if not model.desired.removed else ())
                published[name] = routes.model_routes(model, self.settings)
            except Exception as error:  # Its last status stands, and the other models go on.
                self._due[name] = now + _AFTER_ERROR_SECONDS
                self._warn(name, [f"a fault in tenserve holds it as it is: {describe(error)}"])
                if name not in published:
                    with suppress(Exception):
                        published[name] = routes.model_routes(self.model(name), self.settings)
        self._survey_parts()
        ended = [n for n, e in self.entries.items() if e.desired.removed and not e.status.instances]
        for name in {*ended[:-MAX_ENDED], *[n for n in ended if self.entries[n].desired.shard_of]}:
            del self.entries[name]
            self._due.pop(name, None)
        published = {
            n: r for n, r in published.items() if n in self.entries and n not in self.hidden
        }
        ready = self.table.ready or not self.waiting_for()
        if not self.table.serial or (ready, published) != (self.table.ready, self.table.models):
            self.table = Table(self.table.serial + 1, published, ready)
        return set(due)

    def _survey_parts(self) -> None:
        composites = [name for name, each in self.entries.items() if each.has_parts()]
        specs = {name: parts.composite_specs(self.model(name)) for name in composites}
        self._keep_shards(
            [spec for each in specs.values() for spec in each if spec.options.fans_out]
        )

        def find(name: str) -> Model | None:
            is_served = name in self.entries and not self.entries[name].desired.removed
            return self.model(name) if is_served and name not in self.hidden else None

        before, self._parts = self._parts, parts.survey(specs, find)
        names = (before.keys() | self._parts.keys()) & self.entries.keys()
        self.touch(name for name in names if before.get(name) != self._parts.get(name))

    def _keep_shards(self, specs: list[Spec]) -> None:
        """Have an entry for each shard of these versions, and for no other."""
        wanted = {
            each.config.name: each
            for spec in specs
            for each in shards.desired(self.entries[spec.model].desired, spec)
        }
        self.entries |= {name: Entry(wanted[name]) for name in wanted.keys() - self.entries.keys()}
        for name, entry in self.entries.items():
            if of := entry.desired.shard_of:
                before = entry.desired, entry.listing
                entry.desired = wanted.get(name) or replace(entry.desired, removed=True)
                entry.record = entry.record or RecordDraft(Record())
                if whole := self.entries.get(of.model):
                    base_path = whole.desired.config.base_path
                    entry.listing = shards.listing(
                        entry.desired, entry.listing, base_path, whole.listing
                    )
                if before != (entry.desired, entry.listing):
                    self.hear({name})

    def _survey(self) -> None:
        wanted = [each.status for each in self.entries.values() if not each.desired.removed]
        self._around = Surroundings(
            version_count=sum(max(len(status.aspired), 1) for status in wanted),
            gpu_share=sum(self.fleet.cluster.gpus) // (len(wanted) or 1),
            next_serial=self.table.serial + 1,
            # With no gateway, nothing is waited for but the table itself.
            gateway_serial=min(self.fleet.gateway_serial(), self.table.serial),
        )

    def _step(self, name: str, now: float) -> None:
        """Again while its own effects change what it sees: its record, or where it is placed."""
        entry = self.entries[name]
        for _ in range(4):
            self.steps += 1
            self._around = replace(self._around, unique=f"{self.steps:x}")
            observed = self.model(name).observed
            status, effects, next_time = step(entry.desired, observed, now)
            self.generation += status != entry.status
            entry.status = status
            self._due.pop(name, None)
            for effect in effects:
                self._apply(name, effect, now)
            self.fleet.forget(name, but=set(status.instances))
            if name not in self._due and status.instances.keys() <= observed.running.keys():
                break
        if next_time is not None:
            self._due.setdefault(name, next_time)

    def _apply(self, name: str, effect: Effect, now: float) -> None:
        match effect:
            case Place(placements):
                self.fleet.place(name, placements, self.settings.config, now)
            case Recycle():
                self._recycle(effect)
            case Scan():
                of = self.entries[name].desired.shard_of
                self.journal.to_scan.add(of.model if of else name)
            case EditRecord(edit):
                self.edit_record(name, edit)
            case CountLoad(spec, seconds):
                self.journal.count_load(spec.shown_path, seconds)
            case Log(spec, text, level):
                self.journal.say_of_version(spec, text, level)

    def _recycle(self, effect: Recycle) -> None:
        self.journal.say(f"Replacing a shared replica: {effect.why}", logging.WARNING)
        self.hear(self.fleet.close(effect.host))

    def _warn(self, name: str, warnings: Iterable[str]) -> None:
        entry, texts = self.entries[name], tuple(map(redact, warnings))
        for text in texts:
            if text not in entry.warnings:
                self.journal.say_of_model(name, text, logging.WARNING)
        entry.warnings = texts

    def loads_beside_calls(self, now: float) -> bool:
        """Whether a version is loading at low priority, and is not just waiting for room."""
        hosts = [host for host in self.fleet.hosts.values() if host.gently]
        models = map(self.model, {spec.model for host in hosts for spec in host.specs.values()})
        return any(
            not capacity.is_starved(model, each, now)
            for model in models
            for each in model.in_phase(Phase.LOADING)
        )

    def waiting_for(self) -> list[str]:
        return [c.name for c in self.configs() if self.entries[c.name].status.default is None]

    def interest(self, name: str) -> frozenset[int]:
        """The versions whose files the poller should look into."""
        entry = self.entries[name]
        status, rejected = entry.status, entry.record.current.rejected if entry.record else {}
        above = {version for version in rejected if version >= (status.default or 0)}
        return frozenset({*status.aspired, *status.serving, *above})
