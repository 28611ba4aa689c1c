"""Owns an inference call from its edge to its outcome: authorize, route, queue, retry and count."""

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from serving import metrics
from serving.config.settings import Listener
from serving.core.calls import TIMED_OUT, Call, Options, Reply
from serving.core.reports import GatewayReport, News
from serving.core.routes import Experiment, ModelRoutes, ModelSpec, Route, Table
from serving.errors import Code, ServingError, describe
from serving.gateway import retry, timing, tracing
from serving.gateway.auth import no_key
from serving.gateway.cold import Cold
from serving.gateway.dispatcher import Dispatcher, OnLoss
from serving.gateway.experiments import Experiments
from serving.gateway.log import Log
from serving.gateway.metrics import Metrics
from serving.gateway.net.clients import Clients
from serving.gateway.net.exchange import Exchange
from serving.gateway.pool import Transports
from serving.gateway.request_log import RequestLog
from serving.gateway.scheduler import Pending
from serving.protocol.codec import Codec

# Gets a call's outcome, once: a reply that was answered, with any code.
Answer = Callable[[Any, Reply], object]
_NO_MODEL = ModelSpec("")
_TIDY_SECONDS = 10.0
_MAX_WAKES = 5  # It may be evicted again before the call reaches it.
_STILL_LOADING = ServingError(Code.DEADLINE_EXCEEDED, "The model is still loading.")
_TOO_LARGE = ServingError(Code.RESOURCE_EXHAUSTED, "The reply exceeds max_send_message_length.")


class Inference(Pending):
    """A client's call."""

    exchange: Any = None
    codec: Any = None
    spec: ModelSpec = _NO_MODEL
    answer: Any = None
    plane: Any = None
    span: Any = None
    wakes: int = 0  # How often it has waited for its model to load.
    watched: tuple[Experiment, Route] | None = None

    def cancel(self) -> None:
        if self.then:
            Pending.cancel(self)
            self.plane.count_abandoned(self)


class DataPlane:
    def __init__(
        self,
        listener: Listener,
        transports: Transports,
        clients: Clients,
        log: Log,
        on_loss: OnLoss,
        cold: Cold,
    ) -> None:
        self.cold, self.tracer = cold, _open_tracer(log)
        self.table = Table()
        self.dispatchers: dict[str, Dispatcher] = {}
        self.metrics, self.request_log = Metrics(), RequestLog()
        self._listener, self._clients, self._log = listener, clients, log
        self._experiments = Experiments(self.dispatchers)
        self._new_dispatcher = partial(
            Dispatcher, transports=transports, listener=listener, on_loss=on_loss
        )
        self._direct: dict[ModelSpec, Dispatcher] = {}  # Specs whose calls need nothing else.
        self._tidied_at = 0.0
        self._max_grpc_reply = listener.channel.get("max_send_message_length", 2**31 - 1)
        self._on_reply = self._replied

    def apply(self, table: Table) -> None:
        before, self.table, self._direct = self.table.models, table, {}
        changed = {n: model for n, model in table.models.items() if model is not before.get(n)}
        for name in (changed.keys() & before.keys()) | (before.keys() - table.models.keys()):
            for route in _routes(before[name]):
                self.dispatchers[route.instance].retired = True
        for name, model in changed.items():
            for route in _routes(model):
                if not (dispatcher := self.dispatchers.get(route.instance)):
                    dispatcher = self.dispatchers[route.instance] = self._new_dispatcher(route)
                elif route != dispatcher.route:
                    dispatcher.update(route)
                dispatcher.retired, dispatcher.model = False, name
        self.cold.apply(table)
        self._experiments.apply(table)

    def submit(
        self,
        exchange: Exchange,
        codec: type[Codec],
        spec: ModelSpec | None,
        body: memoryview,
        encoding: bytes,
        deadline: float,
        answer: Answer,
        options: Options | None = None,
    ) -> None:
        """Leads to one `answer`, unless the client leaves. With no `spec`, the body names it."""
        exchange.work = inference = Inference(
            Call(codec.name, body, options),
            deadline,
            self._on_reply,
            exchange.connection,
            exchange=exchange,
            codec=codec,
            spec=spec or _NO_MODEL,
            answer=answer,
            plane=self,
        )
        if self.tracer or timing.ASK_HEADER in exchange.headers:
            self._watch_times(inference)
        if not exchange.authorized:
            inference.spec = _NO_MODEL
            inference.end(Reply.of_error(no_key()))
        elif encoding and encoding.strip().lower() not in (b"", b"identity"):
            inference.step = asyncio.create_task(self._unpack(inference, encoding.strip()))
        else:
            self._send(inference, exchange.started)

    def _watch_times(self, inference: Inference) -> None:
        exchange, parent = inference.exchange, ""
        timed = timing.ASK_HEADER in exchange.headers
        if self.tracer:
            name = inference.codec.operation
            inference.span, parent = self.tracer.start(exchange.headers, name, exchange.started)
            timed = timed or inference.span.is_recording()
        if timed or parent:
            was_timed = bool(inference.call.options and inference.call.options.timed)
            retry.amend(inference.call, timed=timed or was_timed, trace=parent)

    async def _unpack(self, inference: Inference, encoding: bytes) -> None:
        call, limit = inference.call, self._listener.max_request_bytes
        if inference.codec.protocol == "GRPC":
            limit = self._listener.channel.get("max_receive_message_length", limit)
        try:
            async with asyncio.timeout(inference.deadline - monotonic()):
                call.body = memoryview(await self._clients.unpack(call.body, encoding, limit))
        except Exception as error:
            failure = TIMED_OUT if type(error) is TimeoutError else error
            return inference.end(Reply.of_error(self._log.as_serving_error(failure)))
        inference.step = None
        self._send(inference, monotonic())

    async def _wake(self, inference: Inference) -> None:
        try:
            async with asyncio.timeout(inference.deadline - monotonic()):
                await self.cold.wait(inference.spec.name, len(inference.call.body))
        except Exception as error:
            failure = _STILL_LOADING if type(error) is TimeoutError else error
            return inference.end(Reply.of_error(self._log.as_serving_error(failure)))
        inference.step, inference.wakes = None, inference.wakes + 1
        self._send(inference, monotonic())

    def _send(self, inference: Inference, now: float) -> None:
        try:
            if inference.spec is _NO_MODEL:
                inference.spec = inference.codec.find_model(inference.call.body)
            dispatcher = self._direct.get(inference.spec) or self._route(inference)
            if not (refusal := dispatcher and dispatcher.submit(inference, now)):
                return
        except Exception as error:
            refusal = self._log.as_serving_error(error)
        inference.end(Reply.of_error(refusal))

    def _route(self, inference: Inference) -> Dispatcher | None:
        """None if the call has gone to a canary, or waits for its model to load."""
        spec, call = inference.spec, inference.call
        key = inference.exchange.headers.get(b"x-routing-key", b"")
        try:
            route = self.table.resolve(spec, key, nested=bool(call.options and call.options.chain))
        except ServingError as error:
            if inference.wakes < _MAX_WAKES and self.cold.may_wake(spec.name):
                inference.step = asyncio.create_task(self._wake(inference))
                return None
            if error.code is Code.NOT_FOUND:
                inference.codec.check_syntax(call.body)
            raise
        model, dispatcher = self.table.models[spec.name], self.dispatchers[route.instance]
        if not (
            model.shares
            or model.experiment
            or model.remember_calls
            or model.logging
            or model.internal
        ):
            self._direct[spec] = dispatcher
        if model.logging and random.random() < model.logging.rate:
            retry.amend(call, log=True)
        if route.version == model.default or route.version in model.shares:
            self._experiments.remember(spec.name, call)
            if (tried := model.experiment) and tried.route.instance != route.instance:
                if spec.version is None and spec.label is None:
                    inference.step = self._experiments.try_canary(tried, route, inference, key)
                    if inference.step:
                        return None
                if self._experiments.prepare(tried, call):
                    inference.watched = tried, route
        return dispatcher

    def _replied(self, inference: Inference, reply: Reply) -> None:
        if reply.fate:
            step, reply = retry.after(inference, reply)
            if step is not retry.Next.FINISH:
                inference.then, inference.step, inference.watched = self._on_reply, None, None
                return self._send(inference, monotonic())
        exchange, codec, name = inference.exchange, inference.codec, inference.spec.name
        if len(reply.body) > self._max_grpc_reply and codec.protocol == "GRPC" and not reply.code:
            inference.watched, reply = None, Reply.of_error(_TOO_LARGE)
        inference.answer(exchange, reply)
        if not reply.stream:  # That is counted at its end.
            self.count(inference, reply)
        if inference.watched:
            self._experiments.observe(*inference.watched, inference.call, reply)
        if reply.extra and reply.extra.log:
            model = self.table.models.get(name)
            if model and model.logging:
                self.request_log.add(model.logging.prefix, name, reply.extra.log)

    def count(self, inference: Any, reply: Reply) -> None:
        name, seconds = inference.spec.name, monotonic() - inference.exchange.started
        if reply.code:
            self.metrics.failed(name := self._label(name), inference.codec, reply)
        else:
            self.metrics.succeeded(name, inference.codec, reply, seconds)
        if self.tracer and inference.span:
            self.tracer.end(inference.span, name, reply, seconds)

    def count_abandoned(self, inference: Inference) -> None:
        # At its deadline a client leaves, often just before we would answer.
        late = inference.deadline - monotonic() < 0.05
        reply = Reply(code=Code.DEADLINE_EXCEEDED if late else Code.CANCELLED)
        self.count(inference, reply)

    def refuse(self, codec: type[Codec] | None, spec: ModelSpec, error: Exception) -> Reply:
        """Count a request that failed before it could be submitted, and give its outcome."""
        reply = Reply.of_error(self._log.as_serving_error(error))
        self.metrics.failed(self._label(spec.name), codec, reply)
        return reply

    def described(self, exchange: Exchange, spec: ModelSpec) -> None:
        """Count a REST request for a model's status or metadata."""
        self.metrics.described(spec.name, monotonic() - exchange.started)

    def _label(self, name: str) -> str:
        """Names from requests never become labels."""
        return name if name in self.table.models else ""

    def render_metrics(self, of_siblings: list[bytes]) -> bytes:
        return metrics.render(metrics.summed(self._series(), of_siblings))

    def dump_metrics(self) -> bytes:
        return metrics.dump(self._series())

    def _series(self) -> list[metrics.Family]:
        self.collect()
        return self.metrics.families(self.table, self.dispatchers, self.request_log.dropped)

    def collect(self) -> None:
        """Add the calls that have ended to the metrics."""
        for dispatcher in self.dispatchers.values():
            if dispatcher.batches or dispatcher.batch_waits:
                pool = dispatcher.route.batching.pool_name if dispatcher.route.batching else ""
                name = dispatcher.model
                self.metrics.batched(name, pool, dispatcher.batch_waits, dispatcher.batches)
                dispatcher.batch_waits, dispatcher.batches = [], []
        self.metrics.collect(self.table)

    def survey(self, report: GatewayReport) -> None:
        """Tidy up, and fill in the load. About once a second, even while the watcher is away."""
        self.collect()
        now = monotonic()
        tidy, running = now > self._tidied_at + _TIDY_SECONDS, set()
        self._tidied_at = now if tidy else self._tidied_at
        for instance, dispatcher in list(self.dispatchers.items()):
            if not (tidy or dispatcher.peak or dispatcher.retired or dispatcher.is_in_use()):
                continue
            dispatcher.pool.close_idle(now)
            calls, stuck = dispatcher.survey(now)
            if dispatcher.retired and not calls:
                self.dispatchers.pop(instance).pool.close()
            elif stuck.runs:
                report.stuck[instance] = stuck
            if load := calls if dispatcher.retired else max(calls, dispatcher.peak):
                report.load[instance] = load
            running |= {instance} if calls else set()
            dispatcher.peak = 0
        report.running = frozenset(running)

    def take_news(self, news: News) -> None:
        news.traffic, self.metrics.traffic = self.metrics.traffic, {}
        news.splits, self.metrics.splits = self.metrics.splits, {}
        news.evidence, self._experiments.evidence = self._experiments.evidence, {}


def _routes(model: ModelRoutes) -> list[Route]:
    return [*model.versions.values(), *([model.experiment.route] if model.experiment else [])]


def _open_tracer(log: Log) -> tracing.Tracer | None:
    try:
        return tracing.Tracer() if tracing.is_wanted() else None
    except Exception as error:  # Calls matter more than their traces.
        log.say(logging.ERROR, f"Traces are off: {describe(error)}")
        return None
