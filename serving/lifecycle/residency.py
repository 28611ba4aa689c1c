"""Wakes models that load on demand, and carries out `eviction`'s plan."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from serving.core.reports import News
from serving.lifecycle import eviction, placement
from serving.lifecycle.entry import Entry
from serving.lifecycle.eviction import Resident, Usage
from serving.lifecycle.state import Phase

if TYPE_CHECKING:
    from serving.lifecycle.controller import Controller

_DEFAULT_SHARE = 0.6  # Of the nodes' memory. The rest is for swaps, calls and other processes.
_FORGET_FAILED_SECONDS = 30.0
# Calls a second, over about that long, at which a model leaves the replicas that loads disturb.
_BUSY_RATE, _BUSY_SECONDS = 50, 10.0
_BUSY_SHARE = 0.25  # Of the budget, for the processes of such models.
_LATELY_SECONDS = 5.0


class Residency:
    def __init__(self, controller: "Controller") -> None:
        self._controller = controller
        self.usage: dict[str, Usage] = {}  # Of the models that load on demand, and are awake.
        self.held: set[str] = set()  # Those that may not begin to load yet.
        self.busy: dict[str, int] = {}  # Those that were given replicas of their own, by size.
        self._woken_at = self._called_apart_at = -math.inf
        self._sizes: dict[str, tuple[object, object, int]] = {}

    def budget(self) -> int:
        controller = self._controller
        nodes = round(controller.fleet.cluster.memory * _DEFAULT_SHARE)
        return controller.settings.config.max_loaded_bytes or nodes or 1 << 62

    def admit(self, name: str, now: float, held: bool) -> None:
        self.usage.setdefault(name, Usage(now, now))
        if held:
            self.held.add(name)
            self._woken_at = now

    def loads_beside_calls(self, now: float) -> bool:
        """Whether models have lately been woken, while some in other replicas were called."""
        return now < min(self._woken_at, self._called_apart_at) + _LATELY_SECONDS

    def forget(self, name: str) -> None:
        self.usage.pop(name, None)
        self.held.discard(name)
        self.busy.pop(name, None)

    def hear(self, news: News, now: float) -> None:
        for (name, _), tally in news.traffic.items():
            if name in self.busy or name not in self.usage:
                self._called_apart_at = now
            if usage := self.usage.get(name):
                kept = math.exp(min(usage.used_at - now, 0) / _BUSY_SECONDS)
                usage.recent_calls = usage.recent_calls * kept + tally.calls
                usage.used_at, usage.calls = now, usage.calls + tally.calls
                if usage.recent_calls > _BUSY_RATE * _BUSY_SECONDS and name not in self.busy:
                    self._give_own_replica(name)

    def _give_own_replica(self, name: str) -> None:
        """If it is on a shared CPU replica now, and there is room for one more such process."""
        controller = self._controller
        instances = controller.entries[name].status.instances.values()
        sharing = [each for each in instances if each.shared and each.spec.isolation is None]
        if not sharing or any(each.info and each.info.device == "GPU" for each in sharing):
            return
        needed = sum(placement.footprint(each.spec, shared=False) for each in sharing)
        if len(self.busy) < placement.FEW and (
            needed + sum(self.busy.values()) <= self.budget() * _BUSY_SHARE
        ):
            self.busy[name] = needed
            controller.hear({name})

    def size(self, name: str) -> int:
        """What its versions that are wanted or loaded take."""
        entry = self._controller.entries[name]
        known = self._sizes.get(name)
        if not known or known[0] is not entry.status or known[1] is not entry.listing:
            model = self._controller.model(name)
            live = model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)
            size = sum(placement.footprint(e.spec, e.shared) * max(e.replicas, 1) for e in live)
            for version in set(model.status.aspired) - {each.spec.version for each in live}:
                if (spec := model.spec(version)) and not model.problem(version):
                    size += placement.footprint(
                        spec, placement.may_share(spec, model.config, model.server, 0)
                    )
            known = self._sizes[name] = entry.status, entry.listing, size
        return known[2]

    def balance(self, now: float, in_use: set[str]) -> None:
        """`in_use` has the models that others use."""
        controller = self._controller
        if not self.usage:
            return
        self._sizes = {
            name: each for name, each in self._sizes.items() if name in controller.entries
        }
        busy = {key for _, report in controller.fleet.gateways.values() for key in report.running}
        residents = [
            self._resident(
                name, entry, name in in_use or not busy.isdisjoint(entry.status.instances)
            )
            for name, entry in controller.entries.items()
            if not entry.desired.removed and (name not in self.held or self.size(name))
        ]
        leaving, starting = eviction.plan(residents, self.budget(), now)
        self.held.difference_update(starting)
        controller.touch(starting)
        unserved = (
            n for n in self.usage.keys() - in_use if not controller.entries[n].status.instances
        )
        idle = [
            name for name in unserved if now - self.usage[name].used_at > _FORGET_FAILED_SECONDS
        ]
        for name in {*leaving, *idle}:
            self.evict(name)

    def _resident(self, name: str, entry: Entry, busy: bool) -> Resident:
        if not (usage := self.usage.get(name)):
            return Resident(name, self.size(name))
        status, record = entry.status, entry.record
        instances = status.instances.values()
        deciding = bool(status.candidate or (record and record.unsaved))
        stays = busy or deciding or any(each.stateful and each.info for each in instances)
        loading = any(each.phase in (Phase.LOADING, Phase.LOADED) for each in instances)
        size, started = self.size(name), name not in self.held
        return Resident(
            name, size, usage, started, loading or bool(started and size and not instances), stays
        )

    def evict(self, name: str) -> None:
        entry = self._controller.entries[name]
        entry.desired = replace(entry.desired, removed=True)
        self.forget(name)
        self._controller.hear({name})
