"""One version's queue at one gateway. What queued while the lanes were busy goes as one message."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic

import msgspec

from deployments.gateway.lanes import Lane
from deployments.gateway.targets import Reach, Targets
from deployments.gateway.vigil import Vigil
from serving.config.server import ServerConfig
from serving.errors import Code, ServingError
from serving.lifecycle.table import Route
from serving.protocol.messages import (
    ABANDONED,
    NOT_HERE,
    NOT_REPLAYED,
    NOT_RUN,
    PATIENCE_SECONDS,
    REPLAY,
    TIMED_OUT,
    Batching,
    Call,
    Message,
    Reply,
)

_SWEEP_SECONDS = 0.025
_MESSAGE_SECONDS = 0.02
_MESSAGE_BYTES = 256 << 10
_BATCH_BYTES = 256 << 20
# A call without a deadline still gives up when no replica appears.
_MAX_WAIT_SECONDS = 900.0
_LOST = b"The replica died. The call was not tried again: it writes state, or had been tried twice."
# Gets a call's reply, once. It is called at once, so it must not submit another call itself.
Then = Callable[[Reply], object]


class Pending(msgspec.Struct):
    call: Call
    then: Then | None  # None once the call has ended.
    queued_at: float
    deadline: float
    retried: bool = False

    def end(self, code: int, text: bytes = b"") -> None:
        if then := self.then:
            self.then = None
            then(Reply(0, code, text))

    def cancel(self) -> None:
        self.end(ABANDONED)


class Dispatcher:
    def __init__(self, route: Route, reach: Reach, config: ServerConfig, vigil: Vigil) -> None:
        self.targets, self._vigil = Targets(self, reach), vigil
        self.queue: deque[Pending] = deque()
        self.running = self.peak = 0
        self.retired = self.lost_calls = False
        self.batch_waits: list[float] = []
        self.batches: list[tuple[int, int]] = []
        self._config, self._max_bytes = config, config.max_queued_bytes
        self._loop = asyncio.get_running_loop()
        self._bytes = 0
        self._seconds_per_call = PATIENCE_SECONDS / 2
        self._rows_per_call = 1.0
        self._alone_until = 0.0
        self._calls_per_message = 1
        self._weight = 1.0  # Of the next measurement.
        self._held = 0  # The size of the batch that is being waited for.
        self._crowded = self._sweeping = False
        self.update(route)

    def update(self, route: Route) -> None:
        self.route = route
        self._held = 0
        self._set_room()
        self.targets.update(route)
        self._dispatch()

    def ask(self, call: Call, deadline: float) -> asyncio.Future[Reply]:
        future: asyncio.Future[Reply] = self._loop.create_future()

        def then(reply: Reply) -> None:
            if not future.done():
                future.set_result(reply)

        pending = self.submit(call, monotonic(), deadline, then)
        future.add_done_callback(lambda _: pending.cancel())
        return future

    def submit(self, call: Call, now: float, deadline: float, then: Then) -> Pending:
        queue = self.queue
        self._bytes += len(call.body)
        if len(queue) >= self._room or self._bytes > self._max_bytes:
            self._check_room(len(call.body))
        queue.append(pending := Pending(call, then, now, deadline))
        if len(queue) == 1:
            if self._crowded or self.running:
                self._loop.call_soon(self._dispatch)  # The calls that arrived with it join it.
            else:
                self._dispatch()
            if not self._sweeping:
                self._sweeping = True
                self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        elif self._held and len(queue) >= self._held:
            self._dispatch()
        return pending

    def is_behind(self) -> bool:
        return bool(self.queue) and monotonic() - self.queue[0].queued_at > PATIENCE_SECONDS

    def _check_room(self, size: int) -> None:
        if not self.queue:
            return
        limit = (
            "--max_queued_requests"
            if self._room == self._config.max_queued_requests
            else "max_enqueued_batches"
        )
        if self._bytes > self._max_bytes:
            limit = "--max_queued_bytes"
        self._bytes -= size
        raise ServingError(
            Code.UNAVAILABLE, f"The model's queue is full ({limit}). Try again later."
        )

    def _set_room(self) -> None:
        self._room = self._config.max_queued_requests
        if batching := self.route.batching:
            rows = batching.max_queued_batches * batching.run_rows
            self._room = min(self._room, math.ceil(rows / self._rows_per_call))

    def _batch_size(self, batching: Batching, now: float) -> int:
        """In calls; 0 to wait for a fuller batch, which a call on an idle replica never does."""
        size = int(batching.run_rows / self._rows_per_call) or 1
        wait = self.queue[0].queued_at + batching.timeout_seconds - now
        if not (self.running and len(self.queue) < size and wait > 0):
            self._held = 0
            return size
        if not self._held:
            self._loop.call_later(wait + 0.0005, self._dispatch)
        self._held = size
        return 0

    def _dispatch(self) -> None:
        queue, batching = self.queue, self.route.batching
        if len(queue) + self.running > self.peak:
            self.peak = len(queue) + self.running
        while queue:
            now = monotonic()
            if batching:
                size = self._batch_size(batching, now)
            else:
                size = self._calls_per_message if now > self._alone_until else 1
            lane = size and self.targets.take(now, self._seconds_per_call)
            if not lane:
                return
            calls = self._fill(
                lane, min(size if batching else min(size, lane.most_calls), len(queue)), now
            )
            if not calls:
                self.targets.release(lane)
                continue
            if batching:
                self.batch_waits += [now - pending.queued_at for pending in lane.waiting.values()]
            self.running += len(calls)
            self._crowded = self.running > 1
            lane.sent_at = now
            lane.send(Message(self.route.instance, calls, batching))
            self._vigil.sent(lane, not (self._crowded or queue))

    def _fill(self, lane: Lane, size: int, now: float) -> list[Call]:
        calls, waiting, queue = [], lane.waiting, self.queue
        pending = queue[0]
        taken, most = 0, _BATCH_BYTES if self.route.batching else _MESSAGE_BYTES
        for index in range(size):
            # A call that was lost may be what killed the replica, so it takes no other along again.
            if index and (queue[0].retried or pending.retried):
                break
            pending = queue.popleft()
            call = pending.call
            taken += len(call.body)
            call.index, call.seconds_left = index, pending.deadline - now
            if pending.deadline <= now or not pending.then:
                pending.end(Code.DEADLINE_EXCEEDED, TIMED_OUT)
                continue
            waiting[index] = pending
            calls.append(call)
            if taken > most:
                break
        self._bytes -= taken
        return calls

    def answered(self, lane: Lane, replies: list[Reply]) -> None:
        waiting, version, seconds = lane.waiting, self.route.version, 0.0
        self.running -= len(replies)
        finished = []
        for reply in replies:
            pending = waiting.pop(reply.index)
            if reply.code < 0 and self._turned_back(lane, pending, reply.code):
                continue
            reply.version = version
            seconds += reply.work_seconds
            if reply.extra:
                self.batches += reply.extra.batches
            finished.append((pending, reply))
        if not waiting:
            self.targets.release(lane)
        try:
            if self.queue:
                self._dispatch()  # First, so that the replica works meanwhile.
        finally:
            self._deliver(finished)
        if replies[0].run_seconds:
            self._learn(replies, seconds)

    def _deliver(self, finished: list[tuple[Pending, Reply]]) -> None:
        for pending, reply in finished:
            if then := pending.then:
                pending.then = None
                try:
                    then(reply)
                except Exception as error:  # The other callers still get theirs.
                    self._loop.call_exception_handler(
                        {"message": "A reply was not sent.", "exception": error}
                    )

    def _learn(self, replies: list[Reply], total: float) -> None:
        usual, seconds = self._seconds_per_call, total / len(replies)
        if seconds > 4 * usual and self._weight < 1:
            if total > 2 * PATIENCE_SECONDS:
                # A model with slow and fast calls: for a while, none shares a message.
                self._alone_until = monotonic() + 2
            seconds = 4 * usual  # It may only be that the kernel interrupted it.
        self._seconds_per_call += self._weight * (seconds - usual)
        self._calls_per_message = int(_MESSAGE_SECONDS / (self._seconds_per_call + 1e-6)) or 1
        if self.route.batching:
            rows = sum([reply.rows for reply in replies]) / len(replies)
            self._rows_per_call += self._weight * (rows - self._rows_per_call)
            self._set_room()
        self._weight = 0.1

    def _turned_back(self, lane: Lane, pending: Pending, code: int) -> bool:
        if code == NOT_REPLAYED:
            if pending.retried:
                pending.end(Code.UNAVAILABLE, _LOST)
            return pending.retried
        if code == NOT_HERE:
            self.targets.mark_down(lane, monotonic())
        self._requeue(pending)
        return True

    def _requeue(self, pending: Pending) -> None:
        self.queue.appendleft(pending)
        self._bytes += len(pending.call.body)

    def lost(self, lane: Lane) -> None:
        waiting, lane.waiting = lane.waiting, {}
        self.targets.discard(lane, monotonic())
        self.running -= len(waiting)
        self.lost_calls |= bool(waiting)
        for pending in reversed(waiting.values()):
            if pending.retried:
                pending.end(Code.UNAVAILABLE, _LOST)
            else:
                pending.retried = True
                pending.call.flags |= REPLAY
                self._requeue(pending)
        self._loop.call_soon(self._dispatch)

    def _sweep(self) -> None:
        """Ends the calls that expired or were abandoned. Runs while there are any calls."""
        now = monotonic()
        self._sweeping = bool(self.queue or self.running)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        for lane in self.targets.busy_lanes():
            for pending in lane.waiting.values():
                if pending.deadline <= now:
                    pending.end(Code.DEADLINE_EXCEEDED, b"The model did not answer in time.")
        if self.queue:
            self._sweep_queue(now)
            self._dispatch()

    def _sweep_queue(self, now: float) -> None:
        stranded = not self.targets.any_up(now)
        if stranded and not self.retired:
            self.targets.search()
        ended = False
        for pending in self.queue:
            waited = now - pending.queued_at
            if pending.deadline <= now:
                pending.end(Code.DEADLINE_EXCEEDED, TIMED_OUT)
            elif stranded and self.retired:
                pending.end(NOT_HERE if pending.retried else NOT_RUN)  # The caller routes it anew.
            elif stranded and waited > _MAX_WAIT_SECONDS:
                pending.end(Code.UNAVAILABLE, b"No replica of the version is running.")
            ended |= not pending.then
        if ended:
            self.queue = deque(pending for pending in self.queue if pending.then)
            self._bytes = sum(len(pending.call.body) for pending in self.queue)
