"""The gateway as a Serve deployment: keeps in step with the watcher, and opens its own ports."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from functools import partial
from time import monotonic
from typing import Any

import ray

from deployments import ports, worker
from deployments.gateway import http1, http2, request_log
from deployments.gateway.context import Context
from deployments.gateway.grpc import Grpc
from deployments.gateway.handle_lane import Feeds
from deployments.gateway.port import Port
from deployments.gateway.rest import Rest
from deployments.gateway.router import Router
from deployments.gateway.targets import Reach
from deployments.tls import server_context
from serving import memory
from serving.config.settings import Listener
from serving.errors import Code, ServingError, describe
from serving.lifecycle.table import GatewayReport
from serving.protocol.addressing import ModelSpec
from serving.protocol.messages import Call, Method


class Gateway:
    async def __init__(  # type: ignore[misc]
        self, watcher_app: str, name: str, listener: Listener, on_head: bool
    ) -> None:
        worker.prepare()
        self._name, self._listener = name, listener
        self._watcher = worker.connect(worker.WATCHER, watcher_app)
        node = ray.get_runtime_context().get_node_id() if listener.config.local_lane else None
        self._feeds = Feeds(name)
        reach = Reach(node, partial(worker.connect, worker.REPLICA), self._feeds)
        self._router = Router(reach, listener.config)
        self._context = Context(listener, self._router, self._ask_watcher, on_head)
        self._ports: list[Port] = []
        self._problem = ""
        self._stop = asyncio.Event()
        self._serving = asyncio.create_task(self._serve())
        self._tasks = [
            asyncio.create_task(job()) for job in (self._sync_forever, self._flush_forever)
        ]
        memory.keep_buffers()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)  # Calls make many short-lived objects, and few cycles.

    async def _ask_watcher(self, method: str, *arguments: Any, seconds: float = 30) -> Any:
        try:
            answer = await asyncio.wait_for(
                getattr(self._watcher, method).remote(*arguments), seconds
            )
        except Exception as error:
            raise ServingError(
                Code.UNAVAILABLE, "The watcher is away. Try again shortly."
            ) from error
        if isinstance(answer, ServingError):
            raise answer
        return answer

    async def _sync_forever(self) -> None:
        """Without the watcher, the last table stays in force."""
        while True:
            report = GatewayReport(
                self._name, self._router.table.serial, bool(self._ports), self._problem
            )
            report.stopped = self._serving.done()
            self._router.fill(report)
            report.lines, self._context.lines = self._context.lines, []
            try:
                table, stop = await self._ask_watcher("sync", report, seconds=5)
            except ServingError:
                await asyncio.sleep(0.2)
                continue
            if table:
                self._router.apply(table)
            if stop:
                self._stop.set()

    async def _serve(self) -> None:
        waits = self._listener.config.wait_for_models
        while not self._ports and not self._stop.is_set():
            if self._router.table.ready or (self._router.table.serial and not waits):
                await self._open()
            await asyncio.sleep(0.5 if self._problem else 0.02)
        await self._stop.wait()
        self._context.stopping = True
        await asyncio.gather(*(port.close() for port in self._ports))
        await self._flush()
        self._ports = []

    async def _open(self) -> None:
        listener, rest, grpc = self._listener, Rest(self._context), Grpc(self._context)
        config, opened = listener.config, {}
        try:
            for flag, listening in ports.bind_all(config).items():
                limit = config.max_request_bytes if flag == "rest_api_port" else grpc.limit
                opened[flag] = Port(listening, config, limit)
            for flag, port in opened.items():
                if flag == "rest_api_port":
                    tls = server_context(listener.rest_tls, "http/1.1")
                    await port.open(partial(http1.Connection, port, rest), tls)
                else:
                    tls = server_context(listener.grpc_tls if flag == "port" else None, "h2")
                    await port.open(partial(http2.Connection, port, grpc, listener.channel), tls)
        except Exception as error:
            self._problem = describe(error)
            await asyncio.gather(*(port.close() for port in opened.values()))
        else:
            self._ports, self._problem = list(opened.values()), ""

    async def _flush_forever(self) -> None:
        while True:
            await asyncio.sleep(request_log.FLUSH_SECONDS)
            await asyncio.shield(self._flush())

    async def _flush(self) -> None:
        for problem in set(await self._router.request_log.flush()):
            self._context.log(logging.ERROR, problem)

    async def predict(
        self, spec: ModelSpec, request: bytes, seconds: float
    ) -> bytes | ServingError:
        """For other Serve apps: see deployments.client."""
        router, now = self._router, monotonic()
        call = Call(0, Method.PREDICT, 0, 0.0, memoryview(request))
        reply = await router.attempt(spec, call, b"", now + seconds)
        try:
            reply = await router.recover(spec, call, b"", now + seconds, reply)
        except ServingError as error:
            return error
        router.metrics.succeeded(spec.name, call.method, reply, monotonic() - now)
        return reply.body

    async def feed(self, key: str) -> AsyncIterator[bytes]:
        """For a replica that a handle lane has invited."""
        async for message in self._feeds.read(key):
            yield message

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        self._stop.set()
        await self._serving
