"""Turns calls into replies on one loaded version."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from serving.core.calls import (
    MESSAGE_REPLY_BYTES,
    TIMED_OUT,
    Batching,
    Call,
    Extra,
    Fate,
    NotReplayed,
    Options,
    Reply,
    take_all,
)
from serving.core.specs import LoadOptions
from serving.core.tensors import Tensors
from serving.engine import compare, helpers
from serving.engine.automatic import AUTOMATIC, Automatic
from serving.engine.batching import Batcher, count_rows
from serving.engine.streams import Stream, Streams
from serving.errors import Code, ServingError, invalid
from serving.loaders.base import BUSY_THREADS, Servable
from serving.loaders.calling import CALLER, Caller
from serving.logs import engine_logger as logger
from serving.logs import traceback_of
from serving.protocol.codec import Request, Served
from serving.protocol.codecs import CODECS
from serving.protocol.tfs import prediction_log

# Calls that can share a run, each with its request and its rows; or one call, of 0 rows.
_Group = list[tuple[Call, Request, int]]


class Runner:
    def __init__(self, name: str, version: int, servable: Servable, options: LoadOptions) -> None:
        self.helpers: helpers.Helpers | None = None
        self.servable, self._served = servable, Served(name, version, servable.signatures, options)
        self.codecs = {key: codec(self._served) for key, codec in CODECS.items()}
        self._max_bytes = options.max_tensor_bytes
        self.batcher, self._comparer = Batcher(servable, self._max_bytes), compare.Comparer()
        self.automatic = Automatic(servable)
        self._open_ended = {name for name, each in servable.signatures.items() if each.open_ended}
        self.streams = Streams()
        self._logged: set[str] = set()

    def answer(
        self,
        todo: deque[Call],
        done: deque[Reply],
        batching: Batching | None,
        automatic: bool = False,
    ) -> None:
        """Move calls from `todo` to `done`. Another thread may take from both meanwhile."""
        arrived = now = perf_counter()
        room = MESSAGE_REPLY_BYTES
        if self.servable.calls_models:
            _act_for(list(todo), 0)
        if (first := todo and todo[0].options) and first.resume:
            return done.append(self._resume(todo.popleft(), first))
        if automatic and (len(todo) > 1 or self.automatic.sizes):
            self._answer_together(todo, done)
            batching = AUTOMATIC
        while batching and todo and room >= 0:
            room = self._answer_joined(todo, done, batching, arrived, room)
            now = perf_counter()
        while todo:
            try:
                call = todo.popleft()
            except IndexError:
                return
            try:
                if (left := call.seconds_left - (now - arrived)) < 0:
                    reply = Reply.of_error(TIMED_OUT, call.index)
                elif room < 0:
                    reply = Reply.unanswered(Fate.GIVEN_BACK, call.index)
                else:
                    reply = self._finish(call, left, self._decode(call))
            except (Exception, NotReplayed) as error:
                reply = self._failure(call, error)
            started, now = now, perf_counter()
            reply.work_seconds, room = now - started, room - len(reply.body)
            done.append(reply)

    def run(self, request: Request, seconds: float) -> list[Tensors]:
        """`seconds` limits a run that is open-ended."""
        runs = request.runs
        if self._open_ended and not self._open_ended.isdisjoint(run[0] for run in runs):
            return self.servable.run_within(seconds, runs)
        return [self.servable.run(*runs[0])] if len(runs) == 1 else self.servable.run_together(runs)

    def _decode(self, call: Call, request: Request | None = None) -> Request:
        if self.helpers and not request and len(BUSY_THREADS) > 1 and helpers.is_worth_it(call):
            request = self.helpers.decode(self._served, call)
        request = request or self.codecs[call.codec].decode(call.body)
        signatures = self.servable.signatures
        replay = call.options and call.options.replay
        if replay and any(signatures[run[0]].writes_state for run in request.runs):
            raise NotReplayed
        if signatures[request.runs[0][0]].streams and not self.codecs[call.codec].streams:
            raise invalid(
                "This model streams. Call /v2/models/NAME/infer_stream, or ModelStreamInfer."
            )
        return request

    def _finish(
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
                    _act_for([call], call.seconds_left - seconds_left)
                if self.servable.signatures[signature].streams:
                    generator = self.servable.stream(*request.runs[0])
                    stream = self.streams.begin(Stream(generator, self.codecs[call.codec], request))
                    return self._next_result(call, stream)
                results = self.run(request, seconds_left)
                seconds = perf_counter() - started
            body = self.codecs[call.codec].encode(request, results)
            reply = Reply(call.index, Code.OK, body, signature, seconds)
            if len(results) > 1:
                reply.extra = Extra(examples=request.examples)
            if call.options:
                self._annotate(reply, call, call.options, request, results)
        except (Exception, NotReplayed) as error:
            reply = self._failure(call, error)
            reply.signature, reply.run_seconds = signature, seconds or perf_counter() - started
        return reply

    def _resume(self, call: Call, options: Options) -> Reply:
        if options.close:
            self.streams.close(options.resume)
            return Reply(call.index)
        try:
            return self._next_result(call, self.streams.find(options.resume))
        except (Exception, NotReplayed) as error:
            return self._failure(call, error)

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
            self._annotate(reply, call, call.options, request, [outputs])
        return reply

    def _annotate(
        self, reply: Reply, call: Call, options: Options, request: Request, results: list[Tensors]
    ) -> None:
        reply.extra = extra = reply.extra or Extra()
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

    def _answer_together(self, todo: deque[Call], done: deque[Reply]) -> None:
        """Decode, run and encode all the calls as one, if they are alike. If not, leave them."""
        if not self.automatic.sure:
            return
        began, calls = perf_counter(), take_all(todo)
        with suppress(
            Exception, NotReplayed
        ):  # Whose fault it is will show as each is decoded or run alone.
            codec = self.codecs[calls[0].codec]
            alike = all(c.codec == codec.name and _is_plain(c) for c in calls)
            if alike and (found := codec.decode_together([call.body for call in calls])):
                request, sizes = found
                signature, started = request.runs[0][0], perf_counter()
                outputs = self.automatic.run_joined(request.runs[0], sum(sizes))
                seconds = perf_counter() - started
                bodies = codec.encode_apart(request, outputs, sizes)
                share = (perf_counter() - began) / len(calls)
                replies = [
                    Reply(call.index, Code.OK, body, signature, seconds, share, rows)
                    for call, body, rows in zip(calls, bodies, sizes, strict=True)
                ]
                replies[0].extra = Extra(batches=[(sum(sizes), count_rows(outputs))])
                return done.extend(replies)
        todo.extend(calls)

    def _answer_joined(
        self, todo: deque[Call], done: deque[Reply], settings: Batching, arrived: float, room: int
    ) -> int:
        """Returns the room that is left for replies."""
        began = perf_counter()
        groups = self._decode_groups(todo, done, settings)
        # Until its turn a call stays in `todo`, where it can be given back if an earlier is slow.
        todo.extendleft([call for group in groups[:0:-1] for call, _, _ in reversed(group)])
        for group in groups:
            if room < 0:
                break
            if group is not groups[0]:
                group = [entry for entry in group if _take(todo, entry[0])]
            waited = perf_counter() - arrived
            if late := [call for call, _, _ in group if waited > call.seconds_left]:
                done.extend(Reply.of_error(TIMED_OUT, call.index) for call in late)
                group = [entry for entry in group if waited <= entry[0].seconds_left]
            if group:
                replies = self._run_group(group, settings, arrived)
                share = (perf_counter() - began) / len(group)
                for reply, (_, _, rows) in zip(replies, group, strict=True):
                    reply.rows, reply.work_seconds, room = rows or 1, share, room - len(reply.body)
                if settings is AUTOMATIC and not self.automatic.may_pay(replies[0].signature):
                    replies[0].extra = replies[0].extra or Extra()
                    replies[0].extra.apart = True
                done.extend(replies)
            began = perf_counter()
        return room

    def _decode_groups(
        self, todo: deque[Call], done: deque[Reply], settings: Batching
    ) -> list[_Group]:
        """Stops at the memory that one request may take, since a small body can expand to that."""
        groups: dict[Any, _Group] = {}
        room, ahead = self._max_bytes, self._decode_large(todo)
        while todo and room > 0:
            try:
                call = todo.popleft()
            except IndexError:
                break
            try:
                request = self._decode(call, ahead.pop(call.index, None))
                rows, key = self.batcher.group_key(request.runs[0], settings)
                if settings is AUTOMATIC and not self.automatic.admits(request.runs[0][0], rows):
                    key = None
            except (Exception, NotReplayed) as error:
                done.append(self._failure(call, error))
                continue
            for tensor in request.runs[0][1].values():
                room -= tensor.nbytes
            if key and len(request.runs) == 1:
                groups.setdefault(key, []).append((call, request, rows))
            else:
                groups[call.index] = [(call, request, 0)]
        return list(groups.values())

    def _decode_large(self, todo: deque[Call]) -> dict[int, Request | None]:
        """Side by side, by their index."""
        pool = self.helpers
        if not pool or len(large := list(filter(helpers.is_worth_it, todo.copy()))) < 2:
            return {}
        with ThreadPoolExecutor(pool.most) as threads:
            requests = threads.map(partial(pool.decode, self._served), large)
            return {call.index: request for call, request in zip(large, requests, strict=True)}

    def _run_group(self, group: _Group, settings: Batching, arrived: float) -> list[Reply]:
        runs, sizes = [request.runs[0] for _, request, _ in group], [rows for _, _, rows in group]
        started = perf_counter()
        if not sizes[0]:
            call, request, _ = group[0]
            return [self._finish(call, call.seconds_left - (started - arrived), request)]
        # Half is kept, so that the others can run alone if one caller's rows never end.
        limit = (min([call.seconds_left for call, _, _ in group]) - (started - arrived)) / 2
        if self.servable.calls_models:
            _act_for([call for call, _, _ in group], started - arrived)
        try:
            if settings is AUTOMATIC:
                results, batches = self.automatic.run(self.batcher, runs, sizes)
            else:
                results, batches = self.batcher.run(runs, sizes, settings, limit)
        except (Exception, NotReplayed):
            results, batches = [None] * len(group), []  # Each fails or passes alone.
        seconds, replies = perf_counter() - started, []
        for (call, request, _), outputs in zip(group, results, strict=True):
            if outputs is None:
                left = call.seconds_left - (perf_counter() - arrived)
                replies.append(self._finish(call, left / (1 + (call is not group[-1][0])), request))
            else:
                replies.append(self._finish(call, 0, request, [outputs], seconds))
        replies[0].extra = replies[0].extra or Extra()
        replies[0].extra.batches = batches
        return replies

    def _failure(self, call: Call, error: BaseException) -> Reply:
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
        served, extra = self._served, traceback_of(error)
        if (trace := extra["fields"]["traceback"]) not in self._logged and len(self._logged) < 100:
            self._logged.add(trace)
            logger.error(
                "%s version %d raised an exception", served.name, served.version, extra=extra
            )


def _is_plain(call: Call) -> bool:
    options = call.options
    asks = options and (
        options.judge or options.log or options.keep_outputs or options.reference is not None
    )
    return call.seconds_left > 0 and not asks


def _act_for(calls: list[Call], waited: float) -> None:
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


def _take(todo: deque[Call], call: Call) -> bool:
    try:
        todo.remove(call)
    except ValueError:
        return False
    return True
