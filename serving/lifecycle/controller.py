"""Steps each model when there is news for it, carries out the effects, and builds the table."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from serving.config.models import ModelConfig
from serving.config.settings import Settings
from serving.core.evidence import Evidence
from serving.core.record import Edit, Record
from serving.core.reports import GatewayReport, News, Orders, ReplicaReport
from serving.core.routes import Table
from serving.core.specs import Listing
from serving.errors import describe, redact, unusable
from serving.lifecycle import capacity, explain, routes
from serving.lifecycle.catalog import Catalog
from serving.lifecycle.composition import Composition
from serving.lifecycle.effects import CountLoad, EditRecord, Effect, Log, Place, Recycle, Scan
from serving.lifecycle.entry import Entry
from serving.lifecycle.fleet import Cluster, Fleet
from serving.lifecycle.journal import Journal
from serving.lifecycle.records import RecordDraft
from serving.lifecycle.residency import Residency
from serving.lifecycle.state import Desired, Model, Observed, Parts, Phase, Surroundings
from serving.lifecycle.step import MAX_ENDED, step

_AFTER_ERROR_SECONDS = 5.0
_NO_PARTS = Parts()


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
        self.catalog, self.residency, self.parts = Catalog(), Residency(self), Composition(self)
        self._reconfigured, self._ticked_at = True, 0.0

    def configs(self) -> tuple[ModelConfig, ...]:
        """Those that the flags, the config file or a reload gave."""
        shown = (each for name, each in self.entries.items() if name not in self.hidden)
        live = {
            e.desired.config.name: e.desired.config
            for e in shown
            if e.is_configured() and not e.from_root
        }
        return tuple({**live, **self.catalog.configured}.values())

    def check(self, configs: Sequence[ModelConfig]) -> None:
        check(self.settings, configs)
        before = {config.name: config for config in self.configs()}
        for config in configs:
            if before.get(config.name, config).model_platform != config.model_platform:
                raise unusable(f"{config.name}: a model's platform cannot change. Use a new name.")
        removed = before.keys() - {config.name for config in configs}
        for name in (
            self.parts.by_model.keys() & before.keys() & self.entries.keys() - removed
            if removed
            else ()
        ):
            for instance in self.entries[name].status.instances.values():
                if used := removed.intersection(use.name for use in instance.spec.traits.uses):
                    raise unusable(f"{min(used)} cannot be removed while {name} uses it.")

    def configure(self, configs: Sequence[ModelConfig], hidden: Sequence[ModelConfig] = ()) -> None:
        self.check([*configs, *hidden])
        self.hidden = {config.name for config in hidden}
        wanted = {config.name: config for config in (*configs, *hidden)}
        lazy = {c.name: c for c in configs if self.settings.config.loads_on_demand(c)}
        for name, config in wanted.items():
            if name not in lazy or (name in self.entries and self.entries[name].is_configured()):
                self.add(config)
        for name in self.entries.keys() - wanted.keys():
            if (entry := self.entries[name]).is_configured():
                # Where the root has a folder of its name, it serves on until that has been read.
                entry.from_root = True
        self.know(replace(self.catalog, configured=lazy))
        self.hear(set(self.entries))

    def know(self, catalog: Catalog) -> None:
        """Models that came from the root, and that it has no more, are removed."""
        self.catalog, self._reconfigured, self.generation = catalog, True, self.generation + 1
        for name, entry in self.entries.items():
            if entry.from_root and entry.is_configured() and name not in catalog.in_root:
                self.residency.evict(name)
        self.on_touch()

    def is_from_root(self, name: str) -> bool:
        """A model in the config wins over a folder of its name."""
        entry = self.entries.get(name)
        configured = name in self.catalog.configured or (
            entry and entry.is_configured() and not entry.from_root
        )
        return name in self.catalog.in_root and not configured

    def add(self, config: ModelConfig, from_root: bool = False, woken_at: float = 0.0) -> None:
        """Serve a model, or change its settings."""
        name = config.name
        desired = Desired(config, self.settings.load_options(config), self.settings.config)
        entry = self.entries.setdefault(name, Entry(replace(desired, removed=True)))
        if self.settings.config.loads_on_demand(config) and name not in self.hidden:
            self.residency.admit(name, woken_at, held=bool(woken_at))
        else:
            self.residency.forget(name)
        moved = entry.desired.config.base_path != config.base_path
        if moved or entry.desired.removed:
            entry.listing, entry.record = Listing(), None if moved else entry.record
            self.journal.to_scan.add(name)
        if (entry.desired, entry.from_root) != (desired, from_root):
            entry.desired, entry.from_root = desired, from_root
            self.hear({name})

    def is_due(self, name: str) -> bool:
        """Whether it has news that no step has seen."""
        return self._due.get(name) == 0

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
            parts=self.parts.by_model.get(name, _NO_PARTS),
            held=name in self.residency.held,
            busy=name in self.residency.busy,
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
        self.residency.hear(news, now)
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
        overdue = self.residency.usage and now - self._ticked_at > (
            0.1 if self.residency.held else 5
        )
        if not (self._reconfigured or overdue or any(at <= now for at in self._due.values())):
            return set()
        self._reconfigured, self._ticked_at = False, now
        self.parts.survey()
        due = [name for name, at in self._due.items() if at <= now and name in self.entries]
        self._survey()
        published = dict(self.table.models)
        for name in due:
            try:
                self._step(name, now)
                model = self.model(name)
                self._warn(name, explain.warnings(model, now) if not model.desired.removed else ())
                if (row := routes.model_routes(model, self.settings)) != published.get(name):
                    published[name] = row
            except Exception as error:  # Its last status stands, and the other models go on.
                self._due[name] = now + _AFTER_ERROR_SECONDS
                self._warn(name, [f"a fault in tenserve holds it as it is: {describe(error)}"])
                if name not in published:
                    with suppress(Exception):
                        published[name] = routes.model_routes(self.model(name), self.settings)
        self.parts.survey()
        self.residency.balance(now, self.parts.used)
        ended = [n for n, e in self.entries.items() if e.desired.removed and not e.status.instances]
        unlisted = [n for n in ended if self.entries[n].desired.shard_of or n in self.catalog.names]
        for name in {*ended[:-MAX_ENDED], *unlisted}:
            base_path, status = (
                self.entries[name].desired.config.base_path,
                self.entries[name].status,
            )
            for version in (*status.ended, *status.failures) if name in unlisted else ():
                self.journal.forget_loads(redact(f"{base_path.rstrip('/')}/{version}"))
            del self.entries[name]
            self._due.pop(name, None)
        published = {
            n: r for n, r in published.items() if n in self.entries and n not in self.hidden
        }
        root_is_read = self.catalog.root_is_read or not self.settings.config.model_root
        ready, names = (
            self.table.ready or (root_is_read and not self.waiting_for()),
            self.catalog.names,
        )
        same_names = names is self.table.on_demand or not (names or self.table.on_demand)
        if not (self.table.serial and same_names) or (ready, published) != (
            self.table.ready,
            self.table.models,
        ):
            self.table = Table(self.table.serial + 1, published, ready, names)
        return set(due)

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

    def loaders(self, now: float) -> frozenset[int] | None:
        """The pids of shared replicas that should leave a CPU to calls; None if no load need."""
        hosts = self.fleet.hosts.values()
        if self.residency.loads_beside_calls(now):
            return frozenset(e.address.pid for h in hosts if h.on_demand for e in h.reports())
        names = {spec.model for host in hosts if host.gently for spec in host.specs.values()}
        loading = (
            (m, e)
            for m in map(self.model, names & self.entries.keys())
            for e in m.in_phase(Phase.LOADING)
        )
        return frozenset() if any(not capacity.is_starved(*each, now) for each in loading) else None

    def waiting_for(self) -> list[str]:
        """Under the root, a folder that cannot serve holds up no other."""
        names = self.entries.keys() - self.hidden - self.residency.usage.keys()
        return [
            name
            for name, each in self.entries.items()
            if name in names and each.is_configured() and each.status.default is None
            if not (each.from_root and (each.warnings or each.status.failures))
        ]

    def interest(self, name: str) -> frozenset[int]:
        """The versions whose files the poller should look into."""
        entry = self.entries[name]
        status, rejected = entry.status, entry.record.current.rejected if entry.record else {}
        above = {version for version in rejected if version >= (status.default or 0)}
        return frozenset({*status.aspired, *status.serving, *above})
