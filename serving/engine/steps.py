"""The steps of one call on a loaded version: decode, run and encode."""

import time
from contextlib import suppress
from time import perf_counter

from serving.core.calls import (
    Call,
    Extra,
    Fate,
    NotReplayed,
    Options,
    Reply,
)
from serving.core.specs import LoadOptions
from serving.core.tensors import Tensors
from serving.engine import compare, helpers
from serving.engine.streams import Stream, Streams
from serving.errors import Code, ServingError, invalid
from serving.loaders.base import BUSY_THREADS, Servable
from serving.loaders.calling import CALLER, Caller
from serving.logs import engine_logger as logger
from serving.logs import traceback_of
from serving.protocol.codec import Request, Served
from serving.protocol.codecs import CODECS
from serving.protocol.tfs import prediction_log


class Steps:
    def __init__(self, name: str, version: int, servable: Servable, options: LoadOptions) -> None:
        self.helpers: helpers.Helpers | None = None
        self.servable, self.served = servable, Served(name, version, servable.signatures, options)
        self.codecs = {key: codec(self.served) for key, codec in CODECS.items()}
        self._comparer = compare.Comparer()
        self._open_ended = {name for name, each in servable.signatures.items() if each.open_ended}
        self.streams = Streams()
        self._logged: set[str] = set()

    def run(self, request: Request, seconds: float) -> list[Tensors]:
        """`seconds` limits a run that is open-ended."""
        runs = request.runs
        if self._open_ended and not self._open_ended.isdisjoint(run[0] for run in runs):
            return self.servable.run_within(seconds, runs)
        return [self.servable.run(*runs[0])] if len(runs) == 1 else self.servable.run_together(runs)

    def decode(self, call: Call, request: Request | None = None) -> Request:
        began = perf_counter() if call.options else 0
        if self.helpers and not request and len(BUSY_THREADS) > 1 and helpers.is_worth_it(call):
            request = self.helpers.decode(self.served, call)
        request = request or self.codecs[call.codec].decode(call.body)
        signatures = self.servable.signatures
        replay = call.options and call.options.replay
        if replay and any(signatures[run[0]].writes_state for run in request.runs):
            raise NotReplayed
        if signatures[request.runs[0][0]].streams and not self.codecs[call.codec].streams:
            raise invalid(
                "This model streams. Call /v2/models/NAME/infer_stream, or ModelStreamInfer."
            )
        if began:
            request.decoded = began, perf_counter()
        return request

    def finish(
        self,
        call: Call,
        seconds_left: float,
        request: Request,
        results: list[Tensors] | None = None,
        seconds: float = 0,
    ) -> Reply:
        """Run the model, unless a batch has given `results` in `seconds`, and encode the reply."""
        signature, started = request.runs[0][0], perf_counter()
        try:
            if results is None:
                if self.servable.calls_models:
                    act_for([call], call.seconds_left - seconds_left)
                if self.servable.signatures[signature].streams:
                    generator = self.servable.stream(*request.runs[0])
                    stream = self.streams.begin(Stream(generator, self.codecs[call.codec], request))
                    return self._next_result(call, stream)
                results = self.run(request, seconds_left)
                seconds = perf_counter() - started
            ran = perf_counter() if call.options else 0
            body = self.codecs[call.codec].encode(request, results)
            reply = Reply(call.index, Code.OK, body, signature, seconds)
            if len(results) > 1:
                reply.extra = Extra(examples=request.examples)
            if call.options:
                self._annotate(reply, call, call.options, request, results, ran)
        except (Exception, NotReplayed) as error:
            reply = self.failure(call, error)
            reply.signature, reply.run_seconds = signature, seconds or perf_counter() - started
        return reply

    def resume(self, call: Call, options: Options) -> Reply:
        if options.close:
            self.streams.close(options.resume)
            return Reply(call.index)
        try:
            return self._next_result(call, self.streams.find(options.resume))
        except (Exception, NotReplayed) as error:
            return self.failure(call, error)

    def _next_result(self, call: Call, stream: Stream) -> Reply:
        started, codec, request = perf_counter(), stream.codec, stream.request
        outputs = self.streams.next(stream)
        seconds = perf_counter() - started
        reply = Reply(call.index, Code.OK, b"", request.runs[0][0], seconds, seconds)
        if outputs is None:
            reply.body = codec.encode_end(request)
            return reply
        try:
            reply.body, reply.extra = codec.encode(request, [outputs]), Extra(ticket=stream.ticket)
        except Exception:
            self.streams.close(stream.ticket)
            raise
        if call.options:
            self._annotate(reply, call, call.options, request, [outputs], started + seconds)
        return reply

    def _annotate(
        self,
        reply: Reply,
        call: Call,
        options: Options,
        request: Request,
        results: list[Tensors],
        ran: float,
    ) -> None:
        """`ran` is when the encoding began."""
        reply.extra = extra = reply.extra or Extra()
        if options.timed:
            began, decoded = request.decoded
            extra.times = {
                "decode": decoded - began,
                "batch": max(ran - decoded - reply.run_seconds, 0),  # Waiting for the others in it.
                "run": reply.run_seconds,
                "encode": perf_counter() - ran,
            }
        if options.profile:
            extra.ops = self.servable.profile(request.runs[0], call.seconds_left)
        extra.non_finite = options.judge and compare.non_finite(results)
        if options.log:
            with suppress(Exception):  # An answer that cannot be logged is still an answer.
                log = prediction_log.write(self.codecs[call.codec], request, results)
                log.log_metadata.timestamp_secs = int(time.time())
                extra.log = log.SerializeToString()
        if options.keep_outputs:
            extra.outputs = compare.pack(request.runs, results)
        if options.reference is not None:
            reply.body = b""
            extra.differences = self._comparer.differences(
                request.runs, results, options.reference, options.threshold
            )

    def failure(self, call: Call, error: BaseException) -> Reply:
        if isinstance(error, NotReplayed):
            return Reply.unanswered(Fate.NOT_REPLAYED, call.index)
        if isinstance(error, MemoryError):
            error = ServingError(Code.RESOURCE_EXHAUSTED, "The replica ran out of memory.")
        if not isinstance(error, ServingError):
            self._log_once(error)
            text = f"The model raised {type(error).__name__}: {' '.join(str(error)[:1000].split())}"
            error = ServingError(Code.INTERNAL, text)
        return Reply.of_error(error, call.index)

    def _log_once(self, error: BaseException) -> None:
        served, extra = self.served, traceback_of(error)
        if (trace := extra["fields"]["traceback"]) not in self._logged and len(self._logged) < 100:
            self._logged.add(trace)
            logger.error(
                "%s version %d raised an exception", served.name, served.version, extra=extra
            )


def act_for(calls: list[Call], waited: float) -> None:
    """Say on whose behalf this thread's next run calls other models."""
    asked = [call.options for call in calls if call.options]
    CALLER.set(
        Caller(
            deadline=time.monotonic() - waited + min((c.seconds_left for c in calls), default=0),
            chain=tuple(dict.fromkeys(name for each in asked for name in each.chain)),
            replay=any(each.replay for each in asked),
            trace=next((each.trace for each in asked if each.trace), ""),
        )
    )
