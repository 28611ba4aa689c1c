"""Holds the calls to models that load on demand, until those have loaded."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from serving.config.settings import Listener
from serving.core.reports import unpack
from serving.core.routes import ModelRoutes, Table
from serving.errors import Code, ServingError

_MAX_MODELS = 256
_WAKE_SECONDS = 3600.0


class Cold:
    def __init__(self, listener: Listener, ask_watcher: Callable[..., Awaitable[Any]]) -> None:
        self._listener, self._ask_watcher = listener, ask_watcher
        self._table, self._news = Table(), asyncio.Event()
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._calls = self._bytes = self._questions = 0

    def apply(self, table: Table) -> None:
        self._table = table
        self._news.set()
        self._news = asyncio.Event()

    def may_wake(self, name: str) -> bool:
        """Whether what a call failed to find may only be not loaded yet."""
        if name not in self._table.on_demand:
            return False
        model = self._table.models.get(name)
        return not (model and model.versions) or any(
            e.state in ("START", "LOADING") and not e.code for e in model.statuses
        )

    async def wait(self, name: str, size: int) -> None:
        """For a call of `size` bytes. Any number of them cause one load."""
        listener = self._listener
        too_many = name not in self._loads and len(self._loads) >= _MAX_MODELS
        too_large = self._bytes and self._bytes + size > listener.max_queued_bytes
        if too_many or too_large or self._calls >= listener.max_queued_requests:
            raise ServingError(Code.UNAVAILABLE, "Too many calls are waiting for models to load.")
        if name not in self._loads:
            self._loads[name] = load = asyncio.create_task(self._load(name))
            load.add_done_callback(lambda _: self._loads.pop(name).cancelled() or load.exception())
        self._calls, self._bytes = self._calls + 1, self._bytes + size
        try:
            await asyncio.shield(self._loads[name])
        finally:
            self._calls, self._bytes = self._calls - 1, self._bytes - size

    async def _load(self, name: str) -> None:
        serial = await self._ask_watcher("wake", name, seconds=_WAKE_SECONDS)
        while self._table.serial < serial:
            await self._news.wait()

    def is_unloaded(self, name: str) -> bool:
        model = self._table.models.get(name)
        return name in self._table.on_demand and not (model and model.awake)

    async def table_for(self, name: str, signatures: bool = False) -> Table:
        """One that describes the model. It is loaded only if nothing else gives its signatures."""
        if not self.is_unloaded(name):
            return self._table
        if self._questions >= _MAX_MODELS:
            raise ServingError(
                Code.UNAVAILABLE, "Too many models that are not loaded are asked about."
            )
        self._questions += 1
        try:
            found = await self._ask_watcher("describe_unloaded", name, signatures)
        finally:
            self._questions -= 1
        if found:
            return replace(self._table, models={name: unpack(ModelRoutes, found)})
        await self.wait(name, 0)
        return self._table
