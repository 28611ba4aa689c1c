"""A replica as a Serve deployment."""

import os
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import ray
from ray import serve

from deployments import worker
from deployments.devices import choose_gpus
from deployments.environment import gateway_sockets, node_folder, user_folder
from deployments.handle_server import HandleServer
from serving import logs, machine
from serving.core.reports import Assignment, pack, unpack
from serving.core.routes import Address
from serving.engine import replica
from serving.engine.loading import Folders


class Replica:
    async def __init__(self, watcher_app: str, packed: bytes) -> None:  # type: ignore[misc]
        """Until this returns, Serve sends no handle call, and keeps a replica that it drains."""
        self._replica: replica.Replica | None = None
        given = unpack(Assignment, packed)
        worker.prepare(given.log_format)
        folder, node = node_folder(), ray.get_runtime_context().get_node_id()
        name = serve.get_replica_context().replica_id.unique_id
        # Ray sets this to 1 for a replica that reserves no CPU; the session config decides.
        os.environ.pop("OMP_NUM_THREADS", None)
        gpus = choose_gpus(given, folder / f"gpus-{node[:8]}")
        cpus, threads = round(given.cpus) or machine.cpus(), ThreadPoolExecutor(512)
        address = Address(name, node, str(folder / f"{name}.sock"), cpus, os.getpid(), gpus)
        watcher = worker.watcher_client(watcher_app)
        self._replica = replica.Replica(
            given,
            address,
            Folders(folder, user_folder(), gateway_sockets(watcher_app, node)),
            threads,
            watcher,
        )
        self._handles = HandleServer(self._replica.answer, threads)
        logs.engine_logger.handlers = [logs.Forward(self._replica.log)]
        logs.engine_logger.propagate = False
        if not given.own:
            self._replica.note_faults()
            sys.setswitchinterval(0.0005)  # Or a call would wait 5 ms for a load's Python.
        await self._replica.start()

    async def run(self, request: bytes | str) -> tuple[bytes, str]:
        return await self._handles.run(request)

    async def follow(self, gateway: str, key: str) -> AsyncIterator[bytes]:
        """Answer the messages that a gateway's busy lane streams to it."""
        caller = worker.connect(worker.GATEWAY, gateway).options(stream=True)
        async for replies in self._handles.follow(caller.feed.remote(key)):
            yield replies

    async def locate(self, instance: str) -> bytes | None:
        """Its Address, for a gateway that knows of no replica, as when the watcher is away."""
        assert self._replica
        return pack(self._replica.address) if instance in self._replica.loaded else None

    async def __del__(self) -> None:
        """Serve has waited for handle calls. Those on the socket are ours to wait for."""
        if self._replica:
            await self._replica.stop()
