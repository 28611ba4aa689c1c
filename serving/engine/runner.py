"""Turns calls into replies on one loaded version."""

import logging
import time
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any

from serving.engine import compare
from serving.engine.ahead import Outcome, work_ahead
from serving.engine.batching import Batcher
from serving.engine.requests import Codec, Request
from serving.errors import Code, ServingError
from serving.loaders.base import LoadOptions, Servable
from serving.protocol.messages import (
    JUDGE,
    LOG,
    MESSAGE_REPLY_BYTES,
    NOT_REPLAYED,
    NOT_RUN,
    REPLAY,
    TIMED_OUT,
    Batching,
    Call,
    Extra,
    Method,
    Reply,
)
from serving.protocol.signature import Tensors

logger = logging.getLogger(__name__)
_MULTI_INFERENCE = int(Method.MULTI_INFERENCE)


# Calls that can share a run, each with its request and its rows; or one call, of 0 rows.
_Group = list[tuple[Call, Request, int]]


class _NotReplayed(Exception):
    pass


class Runner:
    def __init__(self, name: str, version: int, servable: Servable, options: LoadOptions) -> None:
        self.servable = servable
        self.codec = Codec(name, version, servable.signatures, options)
        self._max_bytes = options.max_tensor_bytes
        self.batcher = Batcher(servable, self._max_bytes)
        self._open_ended = {name for name, each in servable.signatures.items() if each.open_ended}

    def answer(self, todo: deque[Call], done: deque[Reply], batching: Batching | None) -> None:
        """Move calls from `todo` to `done`. Another thread may take from both meanwhile."""
        arrived = now = perf_counter()
        room = MESSAGE_REPLY_BYTES
        while batching and todo:
            self._answer_joined(todo, done, batching, arrived)
        ahead = work_ahead(todo, self.codec, self.servable, arrived) if len(todo) > 1 else {}
        while todo:
            try:
                call = todo.popleft()
            except IndexError:
                return
            try:
                if (left := call.seconds_left - (perf_counter() - arrived)) < 0:
                    raise ServingError(Code.DEADLINE_EXCEEDED, TIMED_OUT.decode())
                if room < 0:
                    reply = Reply(call.index, NOT_RUN, b"")
                elif call.index in ahead:
                    reply = self._finish(call, left, *ahead.pop(call.index))
                else:
                    request = self.codec.decode(call.method, call.body)
                    if call.flags:
                        self._check_replay(call, request)
                    reply = self._finish(call, left, request)
            except Exception as error:
                reply = _failure(call, error)
            started, now = now, perf_counter()
            reply.work_seconds, room = now - started, room - len(reply.body)
            done.append(reply)

    def run(self, request: Request, seconds: float) -> list[Tensors]:
        """`seconds` limits a run that is open-ended."""
        runs = request.runs
        if self._open_ended and not self._open_ended.isdisjoint(run[0] for run in runs):
            return self.servable.run_within(seconds, runs)
        return [self.servable.run(*runs[0])] if len(runs) == 1 else self.servable.run_together(runs)

    def _check_replay(self, call: Call, request: Request) -> None:
        signatures = self.servable.signatures
        if call.flags & REPLAY and any(signatures[run[0]].writes_state for run in request.runs):
            raise _NotReplayed

    def _finish(
        self,
        call: Call,
        seconds_left: float,
        request: Request,
        results: Outcome | None = None,
        seconds: float = 0,
    ) -> Reply:
        """Runs the model, unless `results` are known already."""
        run, started = request.runs[0], perf_counter()
        try:
            if isinstance(results, Exception):
                return _failed_run(call, run[0], results, seconds)
            if results is None:
                results = self.run(request, seconds_left)
                seconds = perf_counter() - started
            reply = Reply(call.index, 0, self.codec.encode(request, results), run[0], seconds)
            if call.flags or call.method == _MULTI_INFERENCE:
                self._annotate(reply, call, request, results)
        except Exception as error:
            reply = _failed_run(call, run[0], error, perf_counter() - started)
        return reply

    def _annotate(self, reply: Reply, call: Call, request: Request, results: list[Tensors]) -> None:
        reply.extra = extra = Extra(examples=request.examples)
        extra.non_finite = bool(call.flags & JUDGE) and compare.non_finite(results)
        if call.flags & LOG:
            with suppress(Exception):  # An answer that cannot be logged is still an answer.
                log = self.codec.prediction_log(request, results)
                log.log_metadata.timestamp_secs = int(time.time())
                extra.log = log.SerializeToString()
        if call.reference is not None:
            reply.body = b""
        if call.reference:
            theirs = compare.read_reply(request, call.reference, results)
            extra.differences = compare.differences(request, results, theirs)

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
                done.extend(Reply(call.index, Code.DEADLINE_EXCEEDED, TIMED_OUT) for call in late)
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
                request = self.codec.decode(call.method, call.body)
                if call.flags:
                    self._check_replay(call, request)
                rows, key = self.batcher.group_key(request.runs[0], settings)
            except Exception as error:
                done.append(_failure(call, error))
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


def _take(todo: deque[Call], call: Call) -> bool:
    try:
        todo.remove(call)
    except ValueError:
        return False
    return True


def _failed_run(call: Call, signature: str, error: Exception, seconds: float) -> Reply:
    reply = _failure(call, error)
    reply.signature, reply.run_seconds = signature, seconds
    return reply


def _failure(call: Call, error: Exception) -> Reply:
    if isinstance(error, _NotReplayed):
        return Reply(call.index, NOT_REPLAYED, b"")
    if isinstance(error, ServingError):
        return Reply(call.index, error.code, error.message[:4096].encode(errors="replace"))
    if isinstance(error, MemoryError):
        return Reply(call.index, Code.RESOURCE_EXHAUSTED, b"The replica ran out of memory.")
    # Its text may hold the payload, which belongs in no log.
    logger.error("A call failed with %s", type(error).__name__)
    message = f"The model raised {type(error).__name__}: {str(error)[:1000]}"
    return Reply(call.index, Code.INTERNAL, message.encode(errors="replace"))
