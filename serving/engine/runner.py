"""Turns calls into replies on one loaded version."""

import time
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any

from serving.core.calls import (
    MESSAGE_REPLY_BYTES,
    TIMED_OUT,
    Batching,
    Call,
    Extra,
    Fate,
    Options,
    Reply,
)
from serving.core.specs import LoadOptions
from serving.core.tensors import Tensors
from serving.engine import compare
from serving.engine.batching import Batcher
from serving.errors import Code, ServingError
from serving.loaders.base import Servable
from serving.logs import engine_logger as logger
from serving.logs import traceback_of
from serving.protocol.codec import Request, Served
from serving.protocol.codecs import CODECS
from serving.protocol.tfs import prediction_log

# Calls that can share a run, each with its request and its rows; or one call, of 0 rows.
_Group = list[tuple[Call, Request, int]]


class _NotReplayed(Exception):
    pass


class Runner:
    def __init__(self, name: str, version: int, servable: Servable, options: LoadOptions) -> None:
        self.servable, self._served = servable, Served(name, version, servable.signatures, options)
        self.codecs = {key: codec(self._served) for key, codec in CODECS.items()}
        self._max_bytes = options.max_tensor_bytes
        self.batcher, self._comparer = Batcher(servable, self._max_bytes), compare.Comparer()
        self._open_ended = {name for name, each in servable.signatures.items() if each.open_ended}
        self._logged: set[str] = set()

    def answer(self, todo: deque[Call], done: deque[Reply], batching: Batching | None) -> None:
        """Move calls from `todo` to `done`. Another thread may take from both meanwhile."""
        arrived = now = perf_counter()
        room = MESSAGE_REPLY_BYTES
        while batching and todo:
            self._answer_joined(todo, done, batching, arrived)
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
            except Exception as error:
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

    def _decode(self, call: Call) -> Request:
        request, signatures = self.codecs[call.codec].decode(call.body), self.servable.signatures
        replay = call.options and call.options.replay
        if replay and any(signatures[run[0]].writes_state for run in request.runs):
            raise _NotReplayed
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
                results = self.run(request, seconds_left)
                seconds = perf_counter() - started
            body = self.codecs[call.codec].encode(request, results)
            reply = Reply(call.index, Code.OK, body, signature, seconds)
            if len(results) > 1:
                reply.extra = Extra(examples=request.examples)
            if call.options:
                self._annotate(reply, call, call.options, request, results)
        except Exception as error:
            reply = self._failure(call, error)
            reply.signature, reply.run_seconds = signature, seconds or perf_counter() - started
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

    def _answer_joined(
        self, todo: deque[Call], done: deque[Reply], settings: Batching, arrived: float
    ) -> None:
        began = perf_counter()
        groups = self._decode_groups(todo, done, settings)
        # Until its turn a call stays in `todo`, where it can be given back if an earlier is slow.
        todo.extendleft([call for group in groups[:0:-1] for call, _, _ in reversed(group)])
        for group in groups:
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
                    reply.rows, reply.work_seconds = rows or 1, share
                done.extend(replies)
            began = perf_counter()

    def _decode_groups(
        self, todo: deque[Call], done: deque[Reply], settings: Batching
    ) -> list[_Group]:
        """Stops at the memory that one request may take, since a small body can expand to that."""
        groups: dict[Any, _Group] = {}
        room = self._max_bytes
        while todo and room > 0:
            try:
                call = todo.popleft()
            except IndexError:
                break
            try:
                request = self._decode(call)
                rows, key = self.batcher.group_key(request.runs[0], settings)
            except Exception as error:
                done.append(self._failure(call, error))
                continue
            for tensor in request.runs[0][1].values():
                room -= tensor.nbytes
            if key and len(request.runs) == 1:
                groups.setdefault(key, []).append((call, request, rows))
            else:
                groups[call.index] = [(call, request, 0)]
        return list(groups.values())

    def _run_group(self, group: _Group, settings: Batching, arrived: float) -> list[Reply]:
        runs, sizes = [request.runs[0] for _, request, _ in group], [rows for _, _, rows in group]
        started = perf_counter()
        if not sizes[0]:
            call, request, _ = group[0]
            return [self._finish(call, call.seconds_left - (started - arrived), request)]
        # Half is kept, so that the others can run alone if one caller's rows never end.
        limit = (min([call.seconds_left for call, _, _ in group]) - (started - arrived)) / 2
        try:
            results, batches = self.batcher.run(runs, sizes, settings, limit)
        except Exception:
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

    def _failure(self, call: Call, error: Exception) -> Reply:
        if isinstance(error, _NotReplayed):
            return Reply.unanswered(Fate.NOT_REPLAYED, call.index)
        if isinstance(error, MemoryError):
            error = ServingError(Code.RESOURCE_EXHAUSTED, "The replica ran out of memory.")
        if not isinstance(error, ServingError):
            self._log_once(error)
            text = f"The model raised {type(error).__name__}: {str(error)[:1000]}"
            error = ServingError(Code.INTERNAL, text)
        return Reply.of_error(error, call.index)

    def _log_once(self, error: Exception) -> None:
        served, extra = self._served, traceback_of(error)
        if (trace := extra["fields"]["traceback"]) not in self._logged and len(self._logged) < 100:
            self._logged.add(trace)
            logger.error(
                "%s version %d raised an exception", served.name, served.version, extra=extra
            )


def _take(todo: deque[Call], call: Call) -> bool:
    try:
        todo.remove(call)
    except ValueError:
        return False
    return True
