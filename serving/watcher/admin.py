"""The watcher's side of the admin API."""

import asyncio
import os
import time
from typing import Any

from serving.config.decision import Decision
from serving.errors import Code, ServingError, unusable
from serving.lifecycle import decisions, view
from serving.lifecycle.fleet import GATEWAY_LEASE_SECONDS
from serving.lifecycle.state import Model
from serving.watcher.control import Control
from serving.watcher.reloads import Reloads

Json = dict[str, Any]
_SAVE_SECONDS = 10.0


class Admin:
    def __init__(self, control: Control, reloads: Reloads) -> None:
        self._control, self._controller, self._reloads = control, control.controller, reloads

    def _model(self, name: str) -> Model:
        entry = self._controller.entries.get(name)
        if entry is None or entry.desired.removed or name in self._controller.hidden:
            raise ServingError(Code.NOT_FOUND, f"There is no model {name[:200]}.")
        return self._controller.model(name)

    def _view(self, name: str) -> Json:
        model, unsaved = self._model(name), self._control.records.problems.get(name)
        warnings = filter(None, (*self._controller.entries[name].warnings, unsaved))
        described = view.describe(model, warnings, time.time())
        for row in described["versions"] if model.config.shards > 1 else ():
            spec = (
                model.serving[row["version"]].spec
                if row["version"] in model.serving
                else model.spec(row["version"])
            )
            names = (
                [use.name for use in spec.traits.uses if use.name in self._controller.entries]
                if spec
                else []
            )
            row["shards"] = [view.describe_shard(self._controller.model(each)) for each in names]
            described["warnings"] += [
                f"{n}: {text}" for n in names for text in self._controller.entries[n].warnings
            ]
        return described

    def describe(self, name: str | None) -> Json:
        if name is not None:
            now = time.time()
            return self._view(name) | self._control.traffic.view(name, now) | {"now": now}
        gateways = [report for _, report in self._controller.fleet.gateways.values()]
        problems = [f"{each.name}: {each.problem}" for each in gateways if each.problem]
        return {
            "models": [self._view(each.name) for each in self._controller.configs()],
            "gateways": [
                {"name": g.name, "pid": g.pid, "listening": g.listening} for g in gateways
            ],
            "watcher": {"pid": os.getpid()},
            "warnings": list(filter(None, [self._reloads.problem, *problems])),
        }

    def history(self, name: str) -> Json:
        return {"history": view.history(self._model(name))}

    async def decide(self, name: str, body: Json) -> Json:
        """Returns once the calls go where the decision says."""
        decision, model = Decision.read(body), self._model(name)
        if not model.server.state_dir:
            raise unusable(
                "A decision would not outlast a restart. Start the server with --state_dir."
            )
        if model.record is None:
            raise unusable(f"The model's state has not been read. {model.listing.problem}")
        edit, version = decisions.decide(model, decision, time.time())
        if decision.action == "rollback":  # It cannot wait for a store that is away.
            self._controller.edit_record(name, edit)
        else:
            await self._control.records.store_then_apply(name, edit)
        await self._control.settled()
        if version is not None:
            await self._wait_for_move(name, version)
        await self._wait_for_save(name)
        return self._view(name)

    async def _wait_for_move(self, name: str, version: int) -> None:
        deadline = time.time() + self._controller.settings.config.load_timeout_seconds
        while not decisions.is_in_effect(self._model(name), version):
            if time.time() > deadline:
                why = " ".join(self._controller.entries[name].warnings) or "It is still loading."
                raise decisions.not_moved(self._model(name), version, why)
            await asyncio.sleep(0.05)
        if not await self._control.settled(GATEWAY_LEASE_SECONDS + 5):
            raise ServingError(
                Code.UNAVAILABLE, "It is decided, but a gateway has not taken it up."
            )

    async def _wait_for_save(self, name: str) -> None:
        records, deadline = self._control.records, time.time() + _SAVE_SECONDS
        draft = self._controller.entries[name].record
        while draft and draft.unsaved and name not in records.problems:
            if time.time() > deadline:
                records.problems[name] = "--state_dir is slow: the last decision is not stored yet."
            await asyncio.sleep(0.02)
