"""The watcher's side of the admin API."""

import asyncio
import os
import time
from typing import Any

from serving.config.decision import Decision
from serving.errors import Code, ServingError, describe, unusable
from serving.lifecycle import decisions, view
from serving.lifecycle.fleet import GATEWAY_LEASE_SECONDS
from serving.lifecycle.state import Model
from serving.loaders.base import WARMUP_FILE
from serving.protocol.tfs import warmup_bodies
from serving.sources.base import open_source
from serving.watcher.control import Control
from serving.watcher.demand import Demand
from serving.watcher.reloads import Reloads
from serving.watcher.root import Root

Json = dict[str, Any]
_SAVE_SECONDS = 10.0


class Admin:
    def __init__(self, control: Control, reloads: Reloads, root: Root, demand: Demand) -> None:
        self._root, self._demand = root, demand
        self._control, self._controller, self._reloads = control, control.controller, reloads

    def _model(self, name: str) -> Model:
        entry = self._controller.entries.get(name)
        if entry is None or entry.desired.removed or name in self._controller.hidden:
            raise ServingError(Code.NOT_FOUND, f"There is no model {name[:200]}.")
        return self._controller.model(name)

    def _view(self, name: str) -> Json:
        model, unsaved = self._model(name), self._control.records.problems.get(name)
        warnings = filter(
            None, (*self._controller.entries[name].warnings, unsaved, self._root.problems.get(name))
        )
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

    def _is_unloaded(self, name: str) -> bool:
        return name in self._controller.catalog.names and not self._demand.is_awake(name)

    async def describe(
        self, name: str | None, part: str = "", offset: int = 0, limit: int | None = None
    ) -> Json:
        """With a `limit`, a page of all names that hold `part`. Without, those that are loaded."""
        controller, now = self._controller, time.time()
        if name is not None:
            found = (
                view.describe_unloaded(await self._demand.look(name), now)
                if self._is_unloaded(name)
                else self._view(name)
            )
            return found | self._control.traffic.view(name, now) | {"now": now}
        awake = [
            n
            for n, e in controller.entries.items()
            if e.is_configured() and n not in controller.hidden
        ]
        names = [
            n
            for n in (*awake, *sorted(controller.catalog.names.difference(awake)))
            if part.lower() in n.lower()
        ]
        shown = (
            [n for n in names if not self._is_unloaded(n)]
            if limit is None
            else names[offset : offset + limit]
        )
        gateways = [report for _, report in controller.fleet.gateways.values()]
        problems = [f"{each.name}: {each.problem}" for each in gateways if each.problem]
        return {
            "models": [
                view.name_only(n, self._root.problems.get(n))
                if self._is_unloaded(n)
                else self._view(n)
                for n in shown
            ],
            "total": len(names),
            "gateways": [
                {"name": g.name, "pid": g.pid, "listening": g.listening} for g in gateways
            ],
            "watcher": {"pid": os.getpid()},
            "warnings": list(filter(None, [self._reloads.problem, self._root.problem, *problems])),
        }

    async def history(self, name: str) -> Json:
        model = await self._demand.look(name) if self._is_unloaded(name) else self._model(name)
        return {"history": view.history(model)}

    async def warmup(self, name: str, version: int | None) -> Json:
        """A version's first warmup records, as predict bodies."""
        model = await self._demand.look(name) if self._is_unloaded(name) else self._model(name)
        folder = model.listing.folders.get(
            (model.status.default or 0) if version is None else version
        )

        def read() -> list[bytes]:
            source = open_source(model.config.base_path)
            has_file = folder and WARMUP_FILE in source.files(folder)
            return (
                warmup_bodies.bodies(source.read(folder, WARMUP_FILE))
                if folder and has_file
                else []
            )

        try:
            return {"bodies": [each.decode() for each in await asyncio.to_thread(read)]}
        except Exception as error:  # Each store has its own.
            raise unusable(f"Cannot read {WARMUP_FILE}: {describe(error)}") from error

    async def decide(self, name: str, body: Json) -> Json:
        """Returns once the calls go where the decision says."""
        decision = Decision.read(body)
        if self._is_unloaded(name):
            await self._demand.wake(name)
        model = self._model(name)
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
