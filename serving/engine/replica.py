"""A replica: loads what the watcher assigns, and answers messages on either transport."""

import asyncio
import faulthandler
import gc
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from serving import memory, pressure
from serving.core.calls import Call, Fate, Message, Reply, Turn
from serving.core.progress import Line
from serving.core.reports import Assignment, Orders, ReplicaReport, pack, unpack
from serving.core.routes import Address
from serving.core.specs import LoadError, Spec
from serving.engine import loading
from serving.engine.helpers import Helpers
from serving.engine.loading import Loaded, LoadFailed
from serving.engine.turns import Turns
from serving.errors import ServingError, describe
from serving.loaders.base import BUSY_THREADS
from serving.logs import engine_logger, logger, traceback_of
from serving.priority import at_low_priority
from serving.transport.socket_server import SocketServer

DRAIN_SECONDS = 20.0
_PARALLEL_LOADS = 2
# In a shared replica, a load that takes longer than this lets the next one start.
_LOAD_TURN_SECONDS = 5.0
_TAKE_OVER_SECONDS = 120.0
_SETTLE_SECONDS = 5.0


class Replica:
    def __init__(
        self,
        assignment: Assignment,
        address: Address,
        folders: loading.Folders,
        threads: Executor,
        ask_watcher: Callable[..., Awaitable[Any]],
    ) -> None:
        self._assignment, self.address, self._folders = assignment, address, folders
        self._threads, self._ask_watcher = threads, ask_watcher
        self._revision, self._settled_at, self._unsettled, self._frozen = 0, 0.0, False, False
        self.loaded: dict[str, Loaded] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._begun: set[str] = set()
        self._failures: dict[str, LoadError] = {}
        self._unreported: set[str] = set()
        self._lines: deque[Line] = deque(maxlen=100)
        self._changed, self._slots = asyncio.Event(), asyncio.Semaphore(_PARALLEL_LOADS)
        self._checked_in = asyncio.Event()
        self._turns, self._trimmer = Turns(), memory.Trimmer()
        self._gil, self._room = pressure.GilProbe(BUSY_THREADS.__len__), pressure.Room()
        # One core is the replica's own, and one the gateway's.
        self._helpers = Helpers(address.cpus - 2) if address.cpus > 2 else None
        self._sockets = SocketServer(Path(address.socket), self.answer)
        # A note of each load in progress outlives a crash, and tells the next replica of it.
        self._notes = folders.node / f"loading-{assignment.host}"
        self._crashed = frozenset(os.listdir(self._notes) if self._notes.exists() else ())
        self._fault_note, self._faulted = folders.node / f"fault-{assignment.host}", False

    def log(self, level: int, text: str, fields: dict[str, Any]) -> None:
        """From any thread. The line goes to the watcher's log."""
        self._lines.append(Line(level, text, fields))

    def note_faults(self) -> None:
        """Have a crash in native code leave a traceback, and log the one of this host's last."""
        file = self._fault_note.open("a+")
        file.seek(0)
        if trace := file.read(20_000):
            extra = {"fields": {"traceback": trace}}
            engine_logger.error("A replica of %s crashed", self._assignment.host, extra=extra)
        file.truncate(0)
        self._faulted = bool(trace)
        faulthandler.enable(file)

    async def start(self) -> None:
        """Returns once it holds what it was started for. Raises if its own version fails."""
        own = self._assignment.own
        replacing = not own and await self._check_in()
        self._checking_in = asyncio.gather(self._check_in_forever(), self._listen_for_orders())
        for instance, spec in own.items():
            await self._load(instance, spec)
            if failure := self._failures.get(instance):
                await self._check_in()
                raise ServingError(failure.code, failure.message)
        if replacing and self._loading:
            await asyncio.wait(self._loading.values(), timeout=_TAKE_OVER_SECONDS)
        memory.keep_buffers()

    def answer(self, message: Message, todo: deque[Call], done: deque[Reply]) -> None:
        loaded, options, turns = (
            self.loaded.get(message.instance),
            message.calls[0].options,
            self._turns,
        )
        if not loaded or (options and options.turn is Turn.WANTED):
            if loaded:
                turns.take()
            fate = Fate.HAS_TURN if loaded else Fate.NOT_LOADED
            todo.clear()
            return done.extend(Reply.unanswered(fate, call.index) for call in message.calls)
        alone = options and options.turn is Turn.HELD
        if not alone:
            turns.enter()
        BUSY_THREADS.append(None)
        try:
            loaded.runner.answer(todo, done, message.batching, message.automatic)
        except Exception as error:  # Its lane ends, and the gateway tries its calls again.
            engine_logger.error("A fault in tenserve lost a message", extra=traceback_of(error))
            raise
        finally:
            BUSY_THREADS.pop()
            turns.end() if alone else turns.leave()

    async def _load(self, instance: str, spec: Spec) -> None:
        first = not (self.loaded or self._begun)
        work = partial(
            copy_context().run,
            loading.load,
            instance,
            spec,
            self._assignment.staging,
            self._folders,
            first,
        )
        self._begun.add(instance)
        # Never in a shared replica, where a slow thread that holds the GIL stalls the others.
        lowered = partial(at_low_priority, work) if self._assignment.gently else work
        try:
            loop = asyncio.get_running_loop()
            self.loaded[instance] = loaded = await loop.run_in_executor(self._threads, lowered)
            loaded.runner.helpers = self._helpers
            self._unreported.add(instance)
        except LoadFailed as failed:
            self._failures[instance] = failed.error
        self._begun.discard(instance)
        self._unsettled = True
        self._changed.set()
        if self._assignment.own:
            self._settle()

    def _settle(self) -> None:
        """Give back what loads and unloads have freed. That stalls calls, so it is done seldom."""
        if self._unsettled and time.monotonic() > self._settled_at + _SETTLE_SECONDS:
            memory.return_memory()
            self._trimmer, self._settled_at, self._unsettled = (
                memory.Trimmer(),
                time.monotonic(),
                False,
            )
            if (
                self.loaded and not self._frozen
            ):  # What the platform imported need not be looked at again.
                self._frozen = True
                gc.freeze()

    async def _listen_for_orders(self) -> None:
        while not self._assignment.own:
            revision = self._revision
            try:
                if await self._ask_watcher(
                    "await_orders", self._assignment.host, revision, seconds=10
                ):
                    self._changed.set()
                    await self._checked_in.wait()
            except Exception:  # The watcher is away.
                await asyncio.sleep(0.5)

    async def _load_in_turn(self, instance: str, spec: Spec) -> None:
        async with self._slots:
            self._notes.mkdir(exist_ok=True)
            (self._notes / instance).touch()
            load = asyncio.create_task(self._load(instance, spec))
            await asyncio.wait([load], timeout=_LOAD_TURN_SECONDS)
        await load
        (self._notes / instance).unlink(missing_ok=True)
        del self._loading[instance]

    async def _check_in_forever(self) -> None:
        while True:
            self._changed.clear()
            await self._check_in()
            self._checked_in.set()
            self._checked_in = asyncio.Event()
            self._settle()
            self._trimmer.trim_if_grown()
            for streams in (each.runner.streams for each in self.loaded.values()):
                for ticket in streams.forgotten():
                    self._threads.submit(streams.close, ticket)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 2.0)

    async def _check_in(self) -> bool:
        """Returns whether this replica is to replace one that still runs."""
        mixing = {key: each.runner.batcher.mixing for key, each in self.loaded.items()}
        report = ReplicaReport(
            host=self._assignment.host,
            address=self.address,
            known=frozenset({*self.loaded, *self._loading, *self._failures, *self._assignment.own}),
            loading=frozenset(self._begun),
            loaded=frozenset(self.loaded),
            infos={key: self.loaded[key].info for key in self._unreported & self.loaded.keys()},
            failures=dict(self._failures),
            mixing={key: frozenset(names) for key, names in mixing.items() if names},
            crashed=self._crashed,
            lines=tuple(self._lines),
            faulted=self._faulted,
            memory=psutil.Process().memory_info().rss,
            room=self._room.read(self._gil.is_saturated()) if self._assignment.own else 0,
        )
        try:
            orders = unpack(Orders, await self._ask_watcher("check_in", pack(report), seconds=5))
        except Exception as error:
            logger.warning("The watcher is away: %s", describe(error))
            return False
        for line in report.lines:
            with suppress(ValueError):
                self._lines.remove(line)
        self._unreported = (self._unreported - report.infos.keys()) | orders.describe
        for instance in self._crashed:
            (self._notes / instance).unlink(missing_ok=True)
        self._crashed = frozenset()
        if not self._assignment.own:
            self._revision = orders.revision
            self._follow(orders)
        return orders.replacing

    def _follow(self, orders: Orders) -> None:
        for instance, spec in orders.load.items():
            self._loading[instance] = asyncio.create_task(self._load_in_turn(instance, spec))
        self._failures = {key: value for key, value in self._failures.items() if key in orders.keep}
        if unwanted := self.loaded.keys() - orders.keep:
            for instance in unwanted:
                self.loaded.pop(instance).files.close()
            self._changed.set()
            self._unsettled = True

    async def stop(self) -> None:
        """Wait until this node's gateways have closed their sockets, and streams have ended."""
        self._checking_in.add_done_callback(lambda both: both.cancelled() or both.exception())
        self._checking_in.cancel()

        def in_use() -> bool:
            streaming = any(each.runner.streams.open for each in self.loaded.values())
            return streaming or bool(self._sockets.connections)

        if in_use():
            self.address = replace(self.address, leaving=True)
        deadline = time.monotonic() + DRAIN_SECONDS
        while in_use() and time.monotonic() < deadline:
            await self._check_in()
            await asyncio.sleep(0.1)
        self._sockets.path.unlink(missing_ok=True)
        self._fault_note.unlink(missing_ok=True)
        with suppress(OSError):
            self._notes.rmdir()
