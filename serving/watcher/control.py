"""The watcher's loops: observe, let the controller decide, save a snapshot, publish, act."""

import asyncio
import logging
import time
from contextlib import suppress

from serving.core.routes import Table
from serving.errors import Code, ServingError, describe
from serving.lifecycle import snapshot
from serving.lifecycle.controller import Controller
from serving.lifecycle.snapshot import Origin
from serving.lifecycle.state import Phase
from serving.watcher.apps import Apps, Backend, Wanted, gateway_prefix
from serving.watcher.pollers import Pollers
from serving.watcher.record_store import RecordStore
from serving.watcher.telemetry import Log, Traffic

_TICK_SECONDS = 0.5
_RECENT_TABLES = 32
# Asking Serve takes a core for some milliseconds. During a load, only a crash is news.
_LOADING_OBSERVE_SECONDS, _QUIET_OBSERVE_SECONDS = 2.0, 10.0


class Control:
    def __init__(
        self, controller: Controller, origin: Origin, backend: Backend, pollers: Pollers, log: Log
    ) -> None:
        self.controller, self.origin, self._backend, self._log = controller, origin, backend, log
        self.table: Table | None = None  # The last that a snapshot covers, and so is safe to show.
        self.pollers, self.records = pollers, RecordStore(controller)
        self.apps = Apps(controller.fleet, controller.settings, backend.head)
        self.traffic = Traffic()
        self._wake, self._act, self._published = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.has_acted = asyncio.Event()
        controller.on_touch = self._wake.set
        self._wanted: Wanted = {}
        self._loaders: frozenset[int] | None = None
        self._saved: object = None
        self._ticks, self._ticked, self._closed = 0, asyncio.Event(), False
        self.recent_tables: dict[int, Table] = {}  # By their serial numbers.

    def wake(self) -> None:
        self._wake.set()

    async def next_table(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._published.wait(), seconds)

    async def next_tick(self) -> None:
        if not self._closed:
            await self._ticked.wait()
        if self._closed:
            raise ServingError(Code.UNAVAILABLE, "The watcher is away. Try again shortly.")

    def close(self) -> None:
        self._closed = True
        self._ticked.set()

    def interrupt(self) -> None:
        """End every wait in `next_table`."""
        self._published.set()
        self._published = asyncio.Event()

    async def settled(self, seconds: float = 5) -> bool:
        """Wait until every gateway routes by the present state. Returns whether they do."""
        ticks, deadline = self._ticks, time.time() + seconds
        while time.time() < deadline:
            if self._ticks < ticks + 2:
                self.wake()
            elif self.controller.fleet.gateway_serial() >= self.controller.table.serial:
                return True
            await asyncio.sleep(0.01)
        return False

    async def tick_forever(self) -> None:
        last = 0.0
        while True:
            self._wake.clear()
            now = time.time()
            if now - last > 4 * _TICK_SECONDS:
                self.controller.fleet.renew_leases(now)
            last = now
            await self._tick(now)
            self._ticks += 1
            self._ticked.set()
            self._ticked = asyncio.Event()
            took = time.time() - now
            # This gathers a burst of reports, unless a call may be waiting for a load.
            rest = took / 2 if self.controller.residency.usage else 0.02 + 3 * took
            await asyncio.sleep(min(rest, _TICK_SECONDS))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_SECONDS)

    async def _tick(self, now: float) -> None:
        controller = self.controller
        if stepped := controller.tick(now):
            self.traffic.note_defaults(controller, now)
        self._log.add(controller.journal.lines)
        controller.journal.lines.clear()
        self.pollers.update(stepped, now)
        self.records.save_changed()
        wanted, table = self.apps.wanted(now), controller.table
        if (state := (table.serial, controller.generation, self.origin, wanted)) != self._saved:
            # Before anyone acts on it, so that the next watcher knows of whatever was done.
            taken = snapshot.take(controller, self.origin)
            await asyncio.to_thread(self._backend.save_snapshot, taken)
            if wanted != self._wanted or (
                table is not self.table and not controller.residency.usage
            ):
                self._act.set()
            self._saved, self._wanted = state, wanted
        if (loaders := controller.loaders(now)) != self._loaders:
            self._loaders = loaders
            self._act.set()
        if table is not self.table:
            self.table = self.recent_tables[table.serial] = table
            if len(self.recent_tables) > _RECENT_TABLES:
                del self.recent_tables[min(self.recent_tables)]
            self.interrupt()

    async def act_forever(self) -> None:
        """Apart from the tick, because Serve's controller may be away."""
        controller, backend, journal = self.controller, self._backend, self.controller.journal
        await self._act.wait()
        while True:
            self._act.clear()
            try:
                await asyncio.to_thread(backend.step_aside, self._loaders)
                await asyncio.to_thread(backend.deploy, self._wanted)
                seen = await asyncio.to_thread(backend.observe)
            except Exception as error:
                journal.say(f"Serve's controller is away: {describe(error)}", logging.WARNING)
                await asyncio.sleep(2)
                continue
            self.has_acted.set()
            for name, why in seen.crashed.items():
                if name.startswith(gateway_prefix(backend.prefix)):
                    journal.say(f"{name}: {why}", logging.ERROR)
            controller.hear_cluster(seen)
            instances = (
                i for e in controller.entries.values() for i in e.status.instances.values()
            )
            quiet = all(each.phase is Phase.READY for each in instances)
            wait = _QUIET_OBSERVE_SECONDS if quiet else _LOADING_OBSERVE_SECONDS
            if seen.apps != self._wanted.keys():
                wait = _TICK_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(self._act.wait(), wait)
