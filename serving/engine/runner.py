"""Answers a message's calls on one loaded version: one at a time, or joined in batches."""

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
    Reply,
    take_all,
)
from serving.core.specs import LoadOptions
from serving.engine import helpers
from serving.engine.automatic import AUTOMATIC, Automatic
from serving.engine.batching import Batcher, count_rows
from serving.engine.steps import Steps, act_for
from serving.errors import Code
from serving.loaders.base import Servable
from serving.protocol.codec import Request

# Calls that can share a run, each with its request and its rows; or one call, of 0 rows.
_Group = list[tuple[Call, Request, int]]


class Runner(Steps):
    def __init__(self, name: str, version: int, servable: Servable, options: LoadOptions) -> None:
        super().__init__(name, version, servable, options)
        self._max_bytes = options.max_tensor_bytes
        self.batcher, self.automatic = Batcher(servable, self._max_bytes), Automatic(servable)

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
            act_for(list(todo), 0)
        if (first := todo and todo[0].options) and first.resume:
            return done.append(self.resume(todo.popleft(), first))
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
                    reply = self.finish(call, left, self.decode(call))
            except (Exception, NotReplayed) as error:
                reply = self.failure(call, error)
            started, now = now, perf_counter()
            reply.work_seconds, room = now - started, room - len(reply.body)
            done.append(reply)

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
                outputs = self.automatic.run_joined(request.runs[0], total := sum(sizes))
                seconds = perf_counter() - started
                bodies = codec.encode_apart(request, outputs, sizes)
                share = (perf_counter() - began) / len(calls)
                replies = [
                    Reply(
                        call.index, Code.OK, body, signature, seconds, share, rows, batch_rows=total
                    )
                    for call, body, rows in zip(calls, bodies, sizes, strict=True)
                ]
                replies[0].extra = Extra(batches=[(total, count_rows(outputs))])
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
                request = self.decode(call, ahead.pop(call.index, None))
                rows, key = self.batcher.group_key(request.runs[0], settings)
                if settings is AUTOMATIC and not self.automatic.admits(request.runs[0][0], rows):
                    key = None
            except (Exception, NotReplayed) as error:
                done.append(self.failure(call, error))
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
            requests = threads.map(partial(pool.decode, self.served), large)
            return {call.index: request for call, request in zip(large, requests, strict=True)}

    def _run_group(self, group: _Group, settings: Batching, arrived: float) -> list[Reply]:
        runs, sizes = [request.runs[0] for _, request, _ in group], [rows for _, _, rows in group]
        started = perf_counter()
        if not sizes[0]:
            call, request, _ = group[0]
            return [self.finish(call, call.seconds_left - (started - arrived), request)]
        # Half is kept, so that the others can run alone if one caller's rows never end.
        limit = (min([call.seconds_left for call, _, _ in group]) - (started - arrived)) / 2
        if self.servable.calls_models:
            act_for([call for call, _, _ in group], started - arrived)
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
                replies.append(self.finish(call, left / (1 + (call is not group[-1][0])), request))
            else:
                replies.append(self.finish(call, 0, request, [outputs], seconds))
                replies[-1].batch_rows = max((rows for rows, _ in batches), default=0)
        replies[0].extra = replies[0].extra or Extra()
        replies[0].extra.batches = batches
        return replies


def _is_plain(call: Call) -> bool:
    options = call.options
    asks = options and (
        options.judge
        or options.timed
        or options.log
        or options.keep_outputs
        or options.reference is not None
    )
    return call.seconds_left > 0 and not asks


def _take(todo: deque[Call], call: Call) -> bool:
    try:
        todo.remove(call)
    except ValueError:
        return False
    return True
