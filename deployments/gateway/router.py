"""Follows the routing table, and takes an inference call from its model spec to its reply."""

import asyncio
import random
from time import monotonic

from deployments.gateway.dispatcher import Dispatcher, Then
from deployments.gateway.experiments import Experiments
from deployments.gateway.metrics import Metrics
from deployments.gateway.port import Work
from deployments.gateway.request_log import RequestLog
from deployments.gateway.targets import Reach
from deployments.gateway.vigil import Vigil
from serving.config.server import ServerConfig
from serving.errors import Code, ServingError
from serving.lifecycle.table import GatewayReport, ModelRoutes, Route, Table
from serving.protocol.addressing import ModelSpec
from serving.protocol.messages import ABANDONED, LOG, NOT_HERE, NOT_RUN, REPLAY, Call, Reply


class Router:
    def __init__(self, reach: Reach, config: ServerConfig) -> None:
        self._reach, self._config, self._vigil = reach, config, Vigil()
        self.table = Table()
        self.dispatchers: dict[str, Dispatcher] = {}
        self.metrics, self.request_log = Metrics(), RequestLog()
        self._experiments = Experiments(self.dispatchers)
        # Specs whose calls need nothing but their dispatcher.
        self._direct: dict[ModelSpec, Dispatcher] = {}

    def apply(self, table: Table) -> None:
        self.table, self._direct = table, {}
        routes: dict[str, Route] = {}
        for model in table.models.values():
            tried = [model.experiment.route] if model.experiment else []
            routes |= {route.instance: route for route in (*model.versions.values(), *tried)}
        for instance, route in routes.items():
            if instance not in self.dispatchers:
                self.dispatchers[instance] = Dispatcher(
                    route, self._reach, self._config, self._vigil
                )
            elif route != self.dispatchers[instance].route:
                self.dispatchers[instance].update(route)
        for instance, dispatcher in self.dispatchers.items():
            dispatcher.retired = instance not in routes
        self._experiments.apply(table)

    def submit(
        self, spec: ModelSpec, call: Call, key: bytes, started: float, deadline: float, then: Then
    ) -> Work:
        """As `attempt`, and for most calls with no task, which would cost more than the rest."""
        if dispatcher := self._direct.get(spec):
            try:
                return dispatcher.submit(call, started, deadline, then)
            except ServingError:
                pass  # The long way turns it into a reply.
        task = asyncio.create_task(self.attempt(spec, call, key, deadline))
        task.add_done_callback(
            lambda _: then(Reply(0, ABANDONED, b"") if task.cancelled() else task.result())
        )
        return task

    async def attempt(self, spec: ModelSpec, call: Call, key: bytes, deadline: float) -> Reply:
        """The caller counts a reply that is OK in `metrics`, and takes any other to `recover`."""
        try:
            return await self._route(spec, call, key, deadline)
        except ServingError as error:
            return Reply(0, error.code, error.message.encode(errors="replace"))

    async def recover(
        self, spec: ModelSpec, call: Call, key: bytes, deadline: float, reply: Reply
    ) -> Reply:
        """Routes anew a call whose version went away. Counts and raises any other failure."""
        while reply.code in (NOT_RUN, NOT_HERE):
            call.flags = REPLAY if reply.code == NOT_HERE else call.flags & REPLAY
            try:
                reply = await self.attempt(spec, call, key, deadline)
            except asyncio.CancelledError:
                self.metrics.failed(self.label(spec), None, call.method, Code.CANCELLED)
                raise
        if reply.code:
            raise self.failure(spec, call, reply)
        return reply

    def failure(self, spec: ModelSpec, call: Call, reply: Reply) -> ServingError:
        """Counts it too."""
        code = Code(reply.code) if reply.code > 0 else Code.UNAVAILABLE
        self.metrics.failed(self.label(spec), reply.version, call.method, code, reply.signature)
        return ServingError(code, reply.body.decode() or "The replica died during the call.")

    def count_if_cancelled(self, task: asyncio.Future[None], spec: ModelSpec, method: int) -> None:
        """For a task that ends by submitting a call. It may be cancelled before it begins."""

        def ended(_: object) -> None:
            if task.cancelled():
                self.metrics.failed(self.label(spec), None, method, Code.CANCELLED)

        task.add_done_callback(ended)

    def label(self, spec: ModelSpec) -> str:
        """Names from requests never become labels."""
        return spec.name if spec.name in self.table.models else ""

    async def _route(self, spec: ModelSpec, call: Call, key: bytes, deadline: float) -> Reply:
        route = self.table.resolve(spec, key)
        model = self.table.models[spec.name]
        if _is_plain(model):
            self._direct[spec] = self.dispatchers[route.instance]
        if model.logging and random.random() < model.logging.sampling_config.sampling_rate:
            call.flags |= LOG
        serving = route.version == model.default or route.version in model.shares
        if serving and (model.experiment or model.remember_calls):
            free = spec.version is None and spec.label is None
            reply = await self._experiments.run(
                spec.name, model, route, call, key if free else None, deadline
            )
        else:
            reply = await self.dispatchers[route.instance].ask(call, deadline)
        if model.logging and reply.extra and reply.extra.log:
            self.request_log.add(
                model.logging.log_collector_config.filename_prefix, spec.name, reply.extra.log
            )
        return reply

    def collect(self) -> None:
        """Once a second or so, whether or not the watcher is there."""
        now = monotonic()
        for instance, dispatcher in list(self.dispatchers.items()):
            if batching := dispatcher.route.batching:
                self.metrics.batched(batching.pool_name, dispatcher.batch_waits, dispatcher.batches)
            dispatcher.batch_waits, dispatcher.batches = [], []
            dispatcher.targets.tidy(now)
            if dispatcher.retired and not (dispatcher.queue or dispatcher.running):
                self.dispatchers.pop(instance).targets.close()
        self.metrics.collect(self.table)

    def fill(self, report: GatewayReport) -> None:
        self.collect()
        for instance, dispatcher in self.dispatchers.items():
            calls = len(dispatcher.queue) + dispatcher.running
            if peak := calls if dispatcher.retired else max(calls, dispatcher.peak):
                report.load[instance] = peak
            if dispatcher.lost_calls:
                report.lost.add(instance)
            dispatcher.peak, dispatcher.lost_calls = 0, False
        report.traffic, self.metrics.traffic = self.metrics.traffic, {}
        report.evidence, self._experiments.evidence = self._experiments.evidence, {}


def _is_plain(model: ModelRoutes) -> bool:
    return not (model.shares or model.experiment or model.remember_calls or model.logging)
