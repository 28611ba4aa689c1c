"""The watcher as a Serve deployment: how it starts and ends, and what others may ask of it."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ray import serve

from deployments import logs, worker
from deployments.environment import RUN_FOLDER
from deployments.watcher import handover, telemetry
from deployments.watcher.children import Children
from deployments.watcher.control import Control
from deployments.watcher.handover import Handover
from deployments.watcher.reloads import Reloads
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.config.settings import Settings, read_models, read_settings
from serving.errors import Code, ServingError, unusable
from serving.lifecycle import explain
from serving.lifecycle.decisions import Decision
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.journal import Line
from serving.lifecycle.manager import Manager
from serving.lifecycle.state import Model, Orders, ReplicaReport
from serving.lifecycle.table import GatewayReport, Table

_SLOW_NODE_CHECKS = (
    "This cluster lacks RAY_health_check_period_ms=1000, so Ray takes a minute to replace the "
    "replicas of a frozen node. Calls are routed around them sooner."
)


def _returns_errors(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Ray would wrap a raised error in a traceback."""

    @functools.wraps(method)
    async def wrapped(*arguments: Any) -> Any:
        try:
            return await method(*arguments)
        except ServingError as error:
            return error

    return wrapped


def _start(app: str, settings: Settings, apps: Children) -> Handover:
    """Take over from the last watcher, if its children still run."""
    seen = apps.observe()
    state = handover.recall(app) if seen.apps else None
    try:
        models = read_models(settings.config)
    except ServingError:
        if state is None:
            raise
        models = state.configured  # The file's poll will report it.
    if state is None:
        # Names never repeat those of an earlier watcher's apps, which may still be ending.
        fleet = Fleet(
            apps.prefix, seen.gpus, issued=int(time.time()) % 10**6 * 1000 * bool(seen.apps)
        )
        state = Handover(Manager(settings, fleet), (), tuple(model.base_path for model in models))
    manager, before = state.manager, state.manager.settings.config
    # A restart alone changes no model, and a change in a polled file must be read twice.
    polled = (
        before.model_config_file == settings.config.model_config_file
        and before.model_config_file_poll_wait_seconds
    )
    keep = manager.table.serial and (
        models == state.configured or polled or before == settings.config
    )
    manager.settings, manager.fleet.apps = settings, seen.apps
    manager.configure(manager.configs() if keep else models)
    state.configured = state.configured if keep else models
    return state


class Watcher:
    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, admin_token: str
    ) -> None:
        worker.prepare()
        logs.configure(config.log_format)
        self._app = serve.get_replica_context().app_name
        self._tasks: list[asyncio.Task[None]] = []
        self._children, self._log = Children(f"{self._app}.tenserve"), telemetry.Log()
        self._stopping = False
        settings = await asyncio.to_thread(read_settings, config, admin_token)
        state = await asyncio.to_thread(_start, self._app, settings, self._children)
        self._manager = state.manager
        self._control = Control(self._app, state, self._children, self._log)
        self._reloads = Reloads(state, self._control.settled)
        notes = list(settings.notes)
        if RUN_FOLDER not in os.environ and "RAY_health_check_period_ms" not in os.environ:
            notes.append(_SLOW_NODE_CHECKS)
        self._log.add(Line(logging.WARNING, note, {}) for note in notes)
        jobs = self._control.tick_forever, self._control.act_forever, self._reloads.poll_file
        self._tasks = [asyncio.create_task(job()) for job in jobs]

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def check_in(self, report: ReplicaReport, known: set[str]) -> Orders:
        self._manager.hear_replica(report, time.time())
        if report.infos or report.failures or report.address.leaving:
            self._control.wake()
        return self._manager.orders(report, known)

    async def sync(self, report: GatewayReport) -> tuple[Table | None, bool]:
        """The table if it is new to this gateway, and whether to stop. Waits a while for one."""
        control, now = self._control, time.time()
        before = self._manager.fleet.gateways.get(report.name)
        if report.problem and (not before or before[1].problem != report.problem):
            report.lines.append((logging.WARNING, f"{report.name}: {report.problem}", {}))
        self._log.add(Line(*line) for line in report.lines)
        control.traffic.add(report.traffic, now)
        self._manager.hear_gateway(report, now)
        for instance in report.lost:
            self._manager.hear_loss(instance, False, now)
        report.lines, report.traffic, report.evidence = [], {}, {}
        same = before and (before[1].serial, *before[1].load) == (report.serial, *report.load)
        if report.lost or not same:
            control.wake()
        if report.serial == control.table.serial:
            scales = any(model.config.replicas for model in self._manager.models.values())
            wait = 1.0 if report.load or scales else 3.0
            await control.next_table(wait if report.listening and not self._stopping else 0.1)
        return control.table if control.table.serial != report.serial else None, self._stopping

    async def stop(self) -> None:
        """Have the gateways finish their calls, because the embedded Ray is about to end."""
        if not self._stopping:
            self._stopping = True
            self._control.interrupt()
            self._log.add([Line(logging.INFO, "Finishing accepted calls", {})])

    async def progress(
        self, announced: bool
    ) -> tuple[list[Line], GatewayReport | None, list[str], bool]:
        """For the command that started the server.

        The log, the head's gateway, the unready models, and whether every verdict is stored.
        """
        await self._log.wait(3.0 if announced and not self._stopping else 0.1)
        await asyncio.sleep(0.05)
        heard = self._manager.fleet.gateways.get(await self.head_gateway())
        waiting = [] if self._control.table.ready else self._manager.waiting_for()
        return self._log.take(), heard and heard[1], waiting, self._control.keeper.is_saved()

    async def head_gateway(self) -> str:
        return self._control.gateway_name(self._control.head)

    def _model(self, name: str) -> Model:
        model = self._manager.models.get(name)
        if model is None or model.removed or name in self._manager.on_trial:
            raise ServingError(Code.NOT_FOUND, f"There is no model {name[:200]}.")
        return model

    @_returns_errors
    async def describe(self, name: str | None) -> dict[str, Any]:
        fleet, now = self._manager.fleet, time.time()
        if name is not None:
            return (
                explain.view(self._model(name), fleet)
                | self._control.traffic.view(name, now)
                | {"now": now}
            )
        problems = [
            f"{key}: {report.problem}"
            for key, (_, report) in fleet.gateways.items()
            if report.problem
        ]
        return {
            "models": [
                explain.view(self._model(each.name), fleet) for each in self._manager.configs()
            ],
            "gateways": [
                {"name": key, "pid": r.pid, "listening": r.listening}
                for key, (_, r) in fleet.gateways.items()
            ],
            "watcher": {"pid": os.getpid()},
            "warnings": list(filter(None, [self._reloads.problem, *problems])),
        }

    @_returns_errors
    async def history(self, name: str) -> dict[str, Any]:
        return {"history": explain.history(self._model(name))}

    @_returns_errors
    async def decide(self, name: str, decision: Decision) -> dict[str, Any]:
        model = self._model(name)
        if not self._manager.settings.config.state_dir:
            raise unusable(
                "A decision would not outlast a restart. Start the server with --state_dir."
            )
        if model.record is None:
            raise unusable(f"The model's state has not been read. {model.listing.problem}")
        await self._control.keeper.decide(name, decision)
        await self._control.settled()
        return explain.view(model, self._manager.fleet)

    @_returns_errors
    async def reload(self, models: Sequence[ModelConfig], trusted: bool) -> dict[str, int]:
        """Returns how much each load counter rose."""
        journal = self._manager.journal
        attempts, micros = journal.loads.copy(), journal.load_micros.copy()
        await self._reloads.push(models, trusted)
        return {
            "/tensorflow/cc/saved_model/load_attempt_count": (journal.loads - attempts).total(),
            "/tensorflow/cc/saved_model/load_latency": (journal.load_micros - micros).total(),
        }

    async def metrics(self) -> bytes:
        pollers = {
            name: each
            for name, each in self._control.pollers.items()
            if name in self._manager.models
        }
        listed_at = {name: each.listed_at() for name, each in pollers.items()}
        return telemetry.metrics(self._manager, listed_at, self._reloads.rejected, time.time())

    async def __del__(self) -> None:
        """On an update the children stay for the next watcher. On removal they go too."""
        for task in self._tasks:
            task.cancel()
        own = (await asyncio.to_thread(serve.status)).applications.get(self._app)
        if own is None or own.status == "DELETING":
            await asyncio.to_thread(self._children.remove_all)
            await asyncio.to_thread(handover.forget, self._app)
