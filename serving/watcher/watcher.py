"""A watcher, as gateways, replicas and the command that started the server call it."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from serving.config import model_file
from serving.core.progress import Line, Progress
from serving.core.reports import GatewayReport, ReplicaReport, Update, pack, unpack
from serving.lifecycle.controller import Controller
from serving.lifecycle.snapshot import Origin
from serving.logs import logger
from serving.protocol import protos
from serving.watcher import telemetry
from serving.watcher.admin import Admin
from serving.watcher.apps import Backend
from serving.watcher.control import Control
from serving.watcher.demand import Demand
from serving.watcher.pollers import Pollers
from serving.watcher.reloads import Reloads
from serving.watcher.root import Root

_ORDERS_SECONDS = 5.0


class Watcher:
    def __init__(
        self, controller: Controller, origin: Origin, backend: Backend, notes: Iterable[str]
    ) -> None:
        self._controller, self._log = controller, telemetry.Log()
        self._root = Root(controller)
        pollers = Pollers(controller, self._root.reread)
        self._control = Control(controller, origin, backend, pollers, self._log)
        self._reloads = Reloads(self._control)
        self._demand = Demand(self._control, self._root)
        self.admin = Admin(self._control, self._reloads, self._root, self._demand)
        self._stopping = False
        self._log.add(Line(logging.WARNING, note) for note in notes)
        jobs = self._control.tick_forever, self._control.act_forever, self._reloads.poll_file
        more = self._root.follow, self._demand.wake_parts_forever
        self._tasks = [asyncio.create_task(job()) for job in (*jobs, *more)]

    async def started(self) -> None:
        """Returns once its first apps are deployed, or Serve's controller seems to be away."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._control.has_acted.wait(), 10)

    def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def close(self) -> None:
        self._control.close()
        for task in self._tasks:
            task.cancel()
        self._control.pollers.stop()
        self._root.stop()
        await self._control.records.flush()
        logger.removeHandler(self._log.handler)

    def check_in(self, report: bytes) -> bytes:
        """Takes a ReplicaReport, and gives Orders."""
        return pack(self._controller.hear_replica(unpack(ReplicaReport, report), time.time()))

    async def await_orders(self, host: str, revision: int) -> bool:
        """Whether a shared replica has new orders. Waits a while for that."""
        deadline, fleet = time.time() + _ORDERS_SECONDS, self._controller.fleet
        while time.time() < deadline:
            if host in fleet.hosts and fleet.hosts[host].revision != revision:
                return True
            await self._control.next_tick()
        return False

    async def wake(self, name: str) -> int:
        return await self._demand.wake(name)

    async def describe_unloaded(self, name: str, signatures: bool) -> bytes | None:
        found = await self._demand.describe(name, signatures)
        return pack(found) if found else None

    async def sync(self, data: bytes) -> bytes:
        """Takes a GatewayReport, and gives an Update. Waits a while for a table that is new."""
        control, report, now = self._control, unpack(GatewayReport, data), time.time()
        before = self._controller.fleet.gateways.get(report.name)
        if report.problem and (not before or before[1].problem != report.problem):
            self._log.add([Line(logging.WARNING, f"{report.name}: {report.problem}")])
        news = self._controller.hear_gateway(report, now)
        self._log.add(news.lines)
        control.traffic.add(news, now)
        if not control.table or control.table.serial == report.serial:
            scales = any(each.desired.config.replicas for each in self._controller.entries.values())
            hurried = self._stopping or report.stopped or not report.listening
            await control.next_table(0.1 if hurried else 1.0 if report.load or scales else 3.0)
        is_new = control.table and control.table.serial != report.serial
        table, changes = control.table if is_new else None, None
        if table and report.takes_changes and (known := control.recent_tables.get(report.serial)):
            changes = table.changes_since(known)
            table = None
        return pack(Update(table, self._stopping, *control.apps.balance(report), changes))

    def lost(self, instance: str, alone: bool) -> None:
        self._controller.hear_loss(instance, alone)

    def secrets(self) -> bytes:
        return pack(self._controller.settings.secrets)

    def head_gateway(self) -> str:
        return self._control.apps.head_gateway()

    async def reload(self, config: bytes, trusted: bool) -> dict[str, int]:
        """Takes a ModelServerConfig. Returns how much each load counter rose."""
        models = model_file.from_proto(protos.parse(protos.ModelServerConfig, config))
        journal = self._controller.journal
        attempts, micros = journal.loads.copy(), journal.load_micros.copy()
        await self._reloads.push(models, trusted)
        return {
            "/tensorflow/cc/saved_model/load_attempt_count": (journal.loads - attempts).total(),
            "/tensorflow/cc/saved_model/load_latency": (journal.load_micros - micros).total(),
        }

    def metrics(self) -> bytes:
        listed_at = self._control.pollers.listed_at()
        return telemetry.metrics(self._controller, listed_at, self._reloads.rejected, time.time())

    def stop(self) -> None:
        """Have the gateways finish their calls, because the embedded Ray is about to end."""
        if not self._stopping:
            self._stopping = True
            self._control.interrupt()
            self._log.add([Line(logging.INFO, "Finishing accepted calls")])

    async def progress(self, announced: bool) -> Progress:
        await self._log.wait(3.0 if announced and not self._stopping else 0.1)
        await asyncio.sleep(0.05)
        controller = self._controller
        heard = controller.fleet.gateways.get(self.head_gateway())
        waiting = [] if controller.table.ready else controller.waiting_for()
        # Any gateway that listens may still be finishing its calls.
        busy = any(each.listening for _, each in controller.fleet.gateways.values())
        finished = not heard or (heard[1].stopped and not busy)
        return Progress(
            lines=self._log.take(),
            waiting=waiting,
            listening=bool(heard and heard[1].listening),
            problem=heard[1].problem if heard else "",
            stopped=self._stopping and finished and self._control.records.is_saved(),
        )
