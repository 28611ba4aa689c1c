"""Keeps each model's record under --state_dir: verdicts as they come, and decisions first."""

import asyncio
import copy
import logging
import time
from collections.abc import Mapping

from deployments.watcher.pollers import Poller
from serving.errors import Code, ServingError, describe
from serving.lifecycle import decisions
from serving.lifecycle.manager import Manager
from serving.lifecycle.record import Record
from serving.sources.records import write_record


class Keeper:
    def __init__(self, manager: Manager, pollers: Mapping[str, Poller]) -> None:
        self._manager, self._journal, self._pollers = manager, manager.journal, pollers
        self._saving: dict[str, asyncio.Task[None]] = {}
        self._deciding = asyncio.Lock()

    def save_changed(self) -> None:
        for name in self._journal.to_save - self._saving.keys():
            self._journal.to_save.discard(name)
            self._saving[name] = asyncio.create_task(self._save(name))

    async def _write(self, name: str, record: Record) -> None:
        if (poller := self._pollers.get(name)) and poller.record_url:
            try:
                await asyncio.to_thread(write_record, poller.record_url, record)
            except Exception as error:  # Each store has its own.
                raise ServingError(
                    Code.UNAVAILABLE, f"Cannot write to --state_dir: {describe(error)}"
                ) from error

    async def _save(self, name: str) -> None:
        try:
            async with self._deciding:
                if (model := self._manager.models.get(name)) and model.record:
                    await self._write(name, copy.deepcopy(model.record))
        except ServingError as error:
            self._journal.say_of_model(name, str(error), logging.ERROR)
            await asyncio.sleep(10)
            self._journal.to_save.add(name)
        del self._saving[name]

    def is_saved(self) -> bool:
        return not (self._saving or self._journal.to_save)

    async def decide(self, name: str, decision: decisions.Decision) -> None:
        """Stored first, so that nothing is done that a restart would forget."""
        async with self._deciding:
            model, now = self._manager.models[name], time.time()
            decision = decisions.complete(model, decision)
            assert model.record
            draft = copy.deepcopy(model.record)
            decisions.apply(model, draft, decision, now)
            await self._write(name, draft)
            model.record = draft
            self._journal.say_of_model(name, draft.history[-1].what)
            self._manager.touch(name)
