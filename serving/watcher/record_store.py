"""Writes each model's record under --state_dir, whenever it differs from the stored one."""

import asyncio
import logging
from collections import defaultdict

from serving.core.record import Edit, Record
from serving.errors import Code, ServingError, describe
from serving.lifecycle.controller import Controller
from serving.sources.records import record_url, update_record

_RETRY_SECONDS = 5.0


class RecordStore:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._journal = controller, controller.journal
        self._saving: dict[str, asyncio.Task[None]] = {}
        self._writing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.problems: dict[str, str] = {}  # By the name of a model whose last write failed.

    def save_changed(self) -> None:
        for name in self._journal.to_save - self._saving.keys():
            self._journal.to_save.discard(name)
            self._saving[name] = asyncio.create_task(self._save(name))

    def is_saved(self) -> bool:
        return not (self._saving or self._journal.to_save)

    async def flush(self) -> None:
        """Wait, briefly, for what is not stored yet."""
        self.save_changed()
        if self._saving:
            await asyncio.wait(self._saving.values(), timeout=_RETRY_SECONDS)

    async def _save(self, name: str) -> None:
        try:
            await self._write(name, [])
        except ServingError as error:
            problem = f"{error} Until that works, a restart forgets the latest decisions."
            if self.problems.get(name) != problem:
                self._journal.say_of_model(name, problem, logging.ERROR)
            self.problems[name] = problem
            await asyncio.sleep(_RETRY_SECONDS)
            self._journal.to_save.add(name)
        del self._saving[name]

    async def store_then_apply(self, name: str, edit: Edit) -> None:
        """So that nothing is done that a restart would forget."""
        if record := await self._write(name, [edit]):
            self._journal.say_event(name, record.history[-1])

    async def _write(self, name: str, more: list[Edit]) -> Record | None:
        async with self._writing[name]:
            entry = self._controller.entries.get(name)
            if not (entry and (draft := entry.record) and (edits := [*draft.unsaved, *more])):
                self.problems.pop(name, None)
                return None
            stored, state_dir = draft.current, entry.desired.server.state_dir
            draft.is_saving = True
            try:
                if state_dir:
                    url = record_url(state_dir, name, entry.desired.config.base_path)
                    stored = await asyncio.to_thread(update_record, url, draft.stored, edits)
            except Exception as error:  # Each store has its own.
                text = f"Cannot write to --state_dir: {describe(error)}"
                raise ServingError(Code.UNAVAILABLE, text) from error
            finally:
                draft.is_saving = False
            draft.saved(stored, len(edits) - len(more))
            self.problems.pop(name, None)
            self._controller.hear({name})
            return stored
