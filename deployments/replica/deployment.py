"""A Serve replica: loads what the watcher assigns, and answers on both lanes."""

import asyncio
import gc
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil
import ray
from ray import serve

from deployments import worker
from deployments.environment import node_folder
from deployments.replica.devices import choose_gpus
from deployments.replica.handles import HandleServer
from deployments.replica.sockets import SocketServer
from serving import machine, memory
from serving.engine import loading
from serving.engine.loading import Loaded, Staging
from serving.engine.warmup import WarmupError
from serving.errors import Code, ServingError, describe
from serving.lifecycle.state import Host, Mishap, Orders, ReplicaReport, Spec
from serving.lifecycle.table import Address
from serving.priority import at_low_priority
from serving.protocol.messages import NOT_HERE, Call, Message, Reply

logger = logging.getLogger(__name__)
DRAIN_SECONDS = 20.0
_PARALLEL_LOADS = 2
# In a shared replica, a load that takes longer than this lets the next one start.
_LOAD_TURN_SECONDS = 5.0
_TAKE_OVER_SECONDS = 120.0


class Replica:
    async def __init__(  # type: ignore[misc]
        self, watcher_app: str, host: Host, staging: Staging
    ) -> None:
        worker.prepare()
        self._host = host
        self._staging = replace(staging, cache=staging.cache or node_folder() / "cache")
        self._loaded: dict[str, Loaded] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._begun: set[str] = set()
        self._failures: dict[str, Mishap] = {}
        self._unreported: set[str] = set()
        self._changed = asyncio.Event()
        self._turns = asyncio.Semaphore(_PARALLEL_LOADS)
        self._threads = ThreadPoolExecutor(512)
        self._watcher = worker.connect(worker.WATCHER, watcher_app)
        folder, node = node_folder(), ray.get_runtime_context().get_node_id()
        name = serve.get_replica_context().replica_id.unique_id
        # Ray sets this to 1 for a replica that reserves no CPU; the session config decides.
        os.environ.pop("OMP_NUM_THREADS", None)
        gpus = choose_gpus(
            host.name, host.resources.gpus or 0, host.spread_gpus, folder / f"gpus-{node[:8]}"
        )
        self._sockets = SocketServer(folder / f"{name}.sock", self._answer)
        self._handles = HandleServer(self._answer, self._threads)
        cpus = round(host.resources.cpus or 0) or machine.cpus()
        self._address = Address(name, node, str(self._sockets.path), cpus, os.getpid(), gpus)
        # A note of each load in progress outlives a crash, and tells the next replica of it.
        self._notes = folder / f"loading-{host.name}"
        self._crashed = frozenset(os.listdir(self._notes) if self._notes.exists() else ())
        replacing = host.shared and await self._check_in()
        self._checking_in = asyncio.create_task(self._check_in_forever())
        # Until the constructor returns, Serve sends no handle call, and keeps a draining replica.
        if not host.shared:
            await self._load_own_version()
        elif replacing and self._loading:
            await asyncio.wait(self._loading.values(), timeout=_TAKE_OVER_SECONDS)
        memory.keep_buffers()

    async def _load_own_version(self) -> None:
        ((instance, spec),) = self._host.specs.items()
        await self._load(instance, spec)
        if self._failures:
            await self._check_in()
            code, message, _ = self._failures[instance]
            raise ServingError(code, message)
        gc.freeze()

    def _answer(self, message: Message, todo: deque[Call], done: deque[Reply]) -> None:
        if loaded := self._loaded.get(message.instance):
            loaded.runner.answer(todo, done, message.batching)
        else:
            done.extend(Reply(call.index, NOT_HERE, b"") for call in message.calls)
            todo.clear()

    async def run(self, request: bytes | str) -> tuple[bytes, str]:
        return await self._handles.run(request)

    async def follow(self, gateway: str, key: str) -> AsyncIterator[bytes]:
        """Answers the messages that a gateway's busy lane feeds it."""
        caller = worker.connect(worker.GATEWAY, gateway).options(stream=True)
        async for replies in self._handles.follow(caller.feed.remote(key)):
            yield replies

    async def locate(self, instance: str) -> Address | None:
        """For a gateway that knows of no replica, as when the watcher is away."""
        return self._address if instance in self._loaded else None

    async def _load(self, instance: str, spec: Spec) -> None:
        notes = node_folder() / f"optimizing-{instance.rpartition('-')[2]}"
        work = partial(loading.load, spec, self._staging, not (self._loaded or self._begun), notes)
        self._begun.add(instance)
        # Never in a shared replica, where a slow thread that holds the GIL stalls the others.
        lowered = partial(at_low_priority, work) if self._host.has_neighbours else work
        try:
            self._loaded[instance] = await asyncio.get_running_loop().run_in_executor(
                self._threads, lowered
            )
            self._unreported.add(instance)
        except Exception as error:
            code = error.code if isinstance(error, ServingError) else Code.UNKNOWN
            seconds = error.seconds if isinstance(error, WarmupError) else None
            self._failures[instance] = Mishap(code, describe(error), seconds)
        self._begun.discard(instance)
        if len(self._loading) <= 1:
            self._changed.set()
            memory.return_memory()

    async def _load_in_turn(self, instance: str, spec: Spec) -> None:
        async with self._turns:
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
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.5 if self._host.shared else 2.0)

    async def _check_in(self) -> bool:
        """Returns whether this replica is to replace one that still runs."""
        known = {*self._loaded, *self._loading, *self._failures}
        report = ReplicaReport(
            host=self._host.name,
            address=self._address,
            loading=frozenset(self._begun),
            loaded=frozenset(self._loaded),
            infos={key: self._loaded[key].info for key in self._unreported & self._loaded.keys()},
            failures=dict(self._failures),
            mixing={
                key: frozenset(each.runner.batcher.mixing)
                for key, each in self._loaded.items()
                if each.runner.batcher.mixing
            },
            crashed=self._crashed,
            memory=psutil.Process().memory_info().rss,
        )
        try:
            orders = await asyncio.wait_for(self._watcher.check_in.remote(report, known), 5)
        except Exception as error:
            logger.warning("The watcher is away: %s", describe(error))
            return False
        self._unreported = (self._unreported - report.infos.keys()) | orders.describe
        for instance in self._crashed:
            (self._notes / instance).unlink(missing_ok=True)
        self._crashed = frozenset()
        if self._host.shared:
            self._follow(orders)
        return bool(orders.replacing)

    def _follow(self, orders: Orders) -> None:
        for instance, spec in orders.load.items():
            self._loading[instance] = asyncio.create_task(self._load_in_turn(instance, spec))
        self._failures = {key: value for key, value in self._failures.items() if key in orders.keep}
        if unwanted := self._loaded.keys() - orders.keep:
            for instance in unwanted:
                self._loaded.pop(instance).files.close()
            self._changed.set()
            memory.return_memory()

    async def __del__(self) -> None:
        """Serve has waited for handle calls. The socket lane's are ours to wait for."""
        self._checking_in.cancel()
        if self._sockets.connections:
            self._address = replace(self._address, leaving=True)
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._sockets.connections and time.monotonic() < deadline:
            await self._check_in()
            await asyncio.sleep(0.1)
        self._sockets.path.unlink(missing_ok=True)
        with suppress(OSError):
            self._notes.rmdir()
