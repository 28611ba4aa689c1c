"""A node's gateway: opens the ports, and keeps in step with the watcher."""

import asyncio
import hashlib
import logging
import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from serving import memory, pressure
from serving.config.settings import Listener, Secrets
from serving.core.reports import GatewayReport, News, Update, first_sibling, pack, unpack
from serving.errors import Code, ServingError, describe
from serving.gateway import request_log
from serving.gateway.api import python
from serving.gateway.api.context import Context
from serving.gateway.api.grpc import Grpc
from serving.gateway.api.rest import Rest
from serving.gateway.auth import Guard
from serving.gateway.cold import Cold
from serving.gateway.data_plane import DataPlane
from serving.gateway.log import Log
from serving.gateway.net import http1, http2, listeners
from serving.gateway.net.clients import Clients
from serving.gateway.net.port import Port
from serving.gateway.net.tls import server_context
from serving.gateway.pool import Transports
from serving.gateway.siblings import Siblings
from serving.transport import nested

_SHED_SECONDS = 5.0
# Between the steps of a sync, so that a call whose replica shares this CPU waits for only one.
_PAUSE_SECONDS = 0.003
AskWatcher = Callable[..., Awaitable[Any]]  # A method's name, then its arguments.


class Gateway:
    def __init__(
        self,
        name: str,
        listener: Listener,
        transports: Transports,
        ask_watcher: AskWatcher,
        offers: Path,
        has_watcher_metrics: bool,
    ) -> None:
        """`offers` starts the paths by which this app's gateways on a node share their sockets."""
        self._name, self._listener, self._ask_watcher = name, listener, ask_watcher
        self._offers, self._has_watcher_metrics = offers, has_watcher_metrics
        self.clients, self.log = Clients(listener), Log(listener.access_log)
        self.plane = DataPlane(
            listener,
            transports,
            self.clients,
            self.log,
            self._report_loss,
            Cold(listener, ask_watcher),
        )
        kind = hashlib.sha256(first_sibling(name).encode()).hexdigest()[:6]
        self._siblings = Siblings(
            offers.with_name(f"{offers.name}.{kind}"), self.plane.dump_metrics
        )
        self._load, self._room, self._shed_at = pressure.ThreadLoad(), pressure.Room(), 0.0
        self._nested = nested.Server(offers, partial(python.submit, self.plane))
        self._ports: list[Port] = []
        self._problem, self._port_taken = "", False
        self._news: News | None = None  # Until the watcher has answered it.
        self._stop = asyncio.Event()
        self._reporting: dict[tuple[str, bool], asyncio.Task[None]] = {}
        self._serving = asyncio.create_task(self._serve())
        jobs = self._sync_forever, self._flush_forever, self.clients.expire_forever
        self._tasks = [asyncio.create_task(job()) for job in jobs]

    async def started(self) -> None:
        """Returns once it listens, cannot listen, or is to stop."""
        while not (self._ports or self._problem or self._stop.is_set() or self._serving.done()):
            await asyncio.sleep(0.05)

    def check_health(self) -> None:
        for task in (*self._tasks, self._serving):
            if task.done():
                task.result()

    async def stop(self) -> None:
        """Close the ports, let accepted calls finish, and hand in what is left to report."""
        self._stop.set()
        await self._serving
        for task in self._tasks:
            task.cancel()
        with suppress(ServingError):
            for _ in range(2):  # The news that awaits an answer, and then the newest.
                await self._sync(seconds=1)

    async def _sync(self, seconds: float) -> None:
        report = GatewayReport(
            self._name, self.plane.table.serial, bool(self._ports), self._problem
        )
        report.stopped, report.port_taken = self._serving.done(), self._port_taken
        report.busy, report.cpus = self._load.read(), self._room.cpus
        report.room = self._room.read(report.busy > pressure.BUSY)
        report.takes_changes = True
        self.plane.survey(report)
        if not self._news:
            self._news = News(uuid.uuid4().hex, lines=self.log.lines)
            self.log.lines = []
            self.plane.take_news(self._news)
        report.news = self._news
        update = unpack(Update, await self._ask_watcher("sync", pack(report), seconds=seconds))
        self._news = None
        if table := self.plane.table.after(update.changes) if update.changes else update.table:
            self.plane.apply(table)
        self.clients.has_siblings = update.has_siblings
        if update.shed and monotonic() > self._shed_at + _SHED_SECONDS:
            self._shed_at = monotonic()
            self.clients.shed()
        if update.stop:
            self._stop.set()

    async def _sync_forever(self) -> None:
        """Without the watcher, the last table stays in force."""
        trimmer = memory.Trimmer()
        while True:
            try:
                await self._sync(seconds=5)
            except ServingError:
                await asyncio.sleep(0.2)
            await asyncio.sleep(_PAUSE_SECONDS)
            trimmer.trim_if_grown()
            self.plane.collect()
            await asyncio.sleep(_PAUSE_SECONDS)

    def _report_loss(self, instance: str, alone: bool) -> None:
        """At once, so that the watcher can move a culprit before its call is tried again."""

        async def report() -> None:
            with suppress(ServingError):
                await self._ask_watcher("lost", instance, alone, seconds=2)
            del self._reporting[instance, alone]

        if (instance, alone) not in self._reporting:
            self._reporting[instance, alone] = asyncio.create_task(report())

    async def _serve(self) -> None:
        sharing = None
        await self._siblings.open()
        await self._nested.open()
        while not sharing and not self._stop.is_set():
            table = self.plane.table
            if table.ready or (table.serial and not self._listener.wait_for_models):
                sharing = await self._open()
            await asyncio.sleep(0.5 if self._problem else 0.02)
        await self._stop.wait()
        for each in (sharing, *self._ports):
            if each:
                each.close()
        await self.clients.finish()
        await self._nested.close(self._listener.shutdown_timeout_seconds)
        self._siblings.close()
        await self._flush()
        if self.plane.tracer:
            await asyncio.to_thread(self.plane.tracer.flush)
        self._ports = []

    async def _open(self) -> listeners.Sharing | None:
        listener, offers = self._listener, self._offers
        try:
            secrets = unpack(Secrets, await self._ask_watcher("secrets", seconds=5))
        except ServingError:
            return None
        guard = Guard(listener, secrets)
        context = Context(
            listener,
            guard,
            self.plane,
            self.clients,
            self.log,
            self._ask_watcher,
            self._siblings,
            self._has_watcher_metrics,
        )
        rest = partial(http1.Connection, self.clients, Rest(context))
        grpc = partial(http2.Connection, self.clients, Grpc(context))
        try:
            serves: dict[str, Any] = {
                "rest_api_port": (rest, server_context(secrets.rest_tls, "http/1.1")),
                "port": (grpc, server_context(secrets.grpc_tls, "h2")),
                "grpc_socket_path": (grpc, None),
            }
            others = list(offers.parent.glob(f"{offers.name}-*"))
            shared = await asyncio.to_thread(listeners.ask_for_sockets, others, listener)
            sockets = listeners.bind_all(listener, shared)
        except Exception as error:
            self._problem = describe(error)
            self._port_taken = isinstance(error, ServingError) and error.code is Code.ALREADY_EXISTS
            return None
        self._ports = [Port(each, self.clients, *serves[flag]) for flag, each in sockets.items()]
        self._problem = ""
        return listeners.Sharing(
            offers.with_name(f"{offers.name}-{os.getpid()}-{id(self) % 9973}"), listener, sockets
        )

    async def _flush_forever(self) -> None:
        while True:
            await asyncio.sleep(request_log.FLUSH_SECONDS)
            await asyncio.shield(self._flush())

    async def _flush(self) -> None:
        for problem in set(await self.plane.request_log.flush()):
            self.log.say(logging.ERROR, problem)
