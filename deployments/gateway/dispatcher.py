"""One version's queue at one gateway. What queued while the lanes were busy goes as one message."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from deployments.gateway.lanes import Lane
from deployments.gateway.targets import PATIENCE_SECONDS, Reach, Targets
from serving.config.server import ServerConfig
from serving.errors import Code, ServingError
from serving.lifecycle.table import Route
from serving.protocol.messages import NOT_HERE, NOT_REPLAYED, NOT_RUN, REPLAY, Call, Message, Reply

Receive = Callable[[], Awaitable[Any]]
_SWEEP_SECONDS = 0.01
_MESSAGE_SECONDS = 0.008
_MESSAGE_CALLS = 32
_MESSAGE_BYTES = 256 << 10
_BATCH_BYTES = 256 << 20
# A call without a deadline still gives up when no replica appears.
_MAX_WAIT_SECONDS = 900.0
_LOST = b"The replica died. The call was not tried again: it writes state, or had been tried twice."


class Pending:
    __slots__ = ("call", "deadline", "future", "queued_at", "receive", "retried")

    def __init__(
        self,
        call: Call,
        future: asyncio.Future[Reply],
        now: float,
        deadline: float,
        receive: Receive | None,
    ) -> None:
        self.call, self.future, self.queued_at, self.deadline = call, future, now, deadline
        self.receive, self.retried = receive, False

    def end(self, code: int, text: bytes = b"") -> None:
        if not self.future.done():
            self.future.set_result(Reply(0, code, text))

    def watch_client(self) -> None:
        """Listening for a hang-up costs too much to do for calls that hardly wait."""
        assert self.receive
        hang_up, self.receive = asyncio.ensure_future(self.receive()), None
        hang_up.add_done_callback(lambda _: self.end(Code.CANCELLED, b"The client left."))
        self.future.add_done_callback(lambda _: hang_up.cancel())


class Dispatcher:
    def __init__(self, route: Route, reach: Reach, config: ServerConfig) -> None:
        self.targets = Targets(self, reach)
        self.queue: deque[Pending] = deque()
        self.running = self.peak = 0
        self.retired = self.lost_calls = False
        self.batch_waits: list[float] = []
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._bytes = 0
        self._seconds_per_call = PATIENCE_SECONDS / 2
        self._rows_per_call = 1.0
        self._alone_until = 0.0
        self._crowded = self._scheduled = self._sweeping = self._measured = False
        self.update(route)

    def update(self, route: Route) -> None:
        self.route = route
        self.targets.update(route)
        self._dispatch()

    def submit(
        self, call: Call, now: float, deadline: float, receive: Receive | None
    ) -> asyncio.Future[Reply]:
        queued, size = len(self.queue), len(call.body)
        if queued:
            self._check_room(queued, size)
        future = self._loop.create_future()
        self.queue.append(Pending(call, future, now, deadline, receive))
        self._bytes += size
        if queued + self.running >= self.peak:
            self.peak = queued + self.running + 1
        if not (self._crowded or self.running or queued):
            self._dispatch()
        elif not self._scheduled:
            # Let the calls that arrived with this one join it.
            self._scheduled = True
            self._loop.call_soon(self._dispatch)
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        return future

    def is_behind(self) -> bool:
        return bool(self.queue) and monotonic() - self.queue[0].queued_at > PATIENCE_SECONDS

    def _check_room(self, queued: int, size: int) -> None:
        batching = self.route.batching
        if queued >= self._config.max_queued_requests:
            limit = "--max_queued_requests"
        elif self._bytes + size > self._config.max_queued_bytes:
            limit = "--max_queued_bytes"
        elif (
            batching
            and queued * self._rows_per_call >= batching.max_queued_batches * batching.run_rows
        ):
            limit = "max_enqueued_batches"
        else:
            return
        raise ServingError(
            Code.UNAVAILABLE, f"The model's queue is full ({limit}). Try again later."
        )

    def _message_size(self, now: float) -> int:
        """How many calls may share the next message; 0 to wait for a fuller batch."""
        batching = self.route.batching
        if batching is None:
            if now < self._alone_until:
                return 1
            return min(_MESSAGE_CALLS, int(_MESSAGE_SECONDS / self._seconds_per_call) or 1)
        size = int(batching.run_rows / self._rows_per_call) or 1
        wait = self.queue[0].queued_at + batching.timeout_seconds - now
        if self.running and len(self.queue) < size and wait > 0:
            return 0
        return size

    def _dispatch(self) -> None:
        self._scheduled = False
        queue = self.queue
        while queue:
            now = monotonic()
            size = self._message_size(now)
            lane = size and self.targets.take(now, self._seconds_per_call)
            if not lane:
                return
            calls: list[Call] = []
            waiting, room = lane.waiting, _BATCH_BYTES if self.route.batching else _MESSAGE_BYTES
            while queue and len(calls) < size and room > 0:
                pending = queue.popleft()
                call = pending.call
                self._bytes -= len(call.body)
                if pending.deadline <= now:
                    pending.end(Code.DEADLINE_EXCEEDED, b"The call timed out in the queue.")
                if pending.future.done():
                    continue
                call.index, call.seconds_left = len(calls), pending.deadline - now
                waiting[call.index] = pending
                calls.append(call)
                room -= len(call.body)
            if not calls:
                self.targets.release(lane)
                return
            if self.route.batching:
                self.batch_waits += [now - pending.queued_at for pending in waiting.values()]
            self.running += len(calls)
            self._crowded = self.running > 1
            lane.sent_at = now
            lane.send(Message(self.route.instance, calls, self.route.batching))

    def answered(self, lane: Lane, replies: list[Reply]) -> None:
        waiting, seconds, rows, ran = lane.waiting, 0.0, 0, 0
        self.running -= len(replies)
        for reply in replies:
            pending = waiting.pop(reply.index)
            if reply.code < 0 and self._turned_back(lane, pending, reply.code):
                continue
            if not pending.future.done():
                pending.future.set_result(reply)
            if reply.run_seconds:
                seconds, rows, ran = seconds + reply.work_seconds, rows + reply.rows, ran + 1
        if ran:
            self._learn(seconds / ran, rows / ran, seconds)
        if not waiting:
            self.targets.release(lane)
        self._dispatch()

    def _learn(self, seconds: float, rows: float, total: float) -> None:
        usual = self._seconds_per_call
        if self._measured and total > 4 * PATIENCE_SECONDS and seconds > 4 * usual:
            # A model with slow and fast calls: for a while, none shares a message.
            self._alone_until = monotonic() + 2
        # One call that the kernel interrupted should not move the estimate far.
        weight = 0.1 if self._measured else 1.0
        self._seconds_per_call += weight * (max(min(seconds, 4 * usual), 1e-6) - usual)
        self._rows_per_call += weight * (rows - self._rows_per_call)
        self._measured = True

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
        if waiting:
            # One of them may be what killed the replica, and should not take the others again.
            self._alone_until = monotonic() + 2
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
                pending.end(Code.DEADLINE_EXCEEDED, b"The call timed out in the queue.")
            elif stranded and self.retired:
                pending.end(NOT_HERE if pending.retried else NOT_RUN)  # The caller routes it anew.
            elif stranded and waited > _MAX_WAIT_SECONDS:
                pending.end(Code.UNAVAILABLE, b"No replica of the version is running.")
            elif pending.receive and waited > 2 * PATIENCE_SECONDS:
                pending.watch_client()
            ended |= pending.future.done()
        if ended:
            self.queue = deque(pending for pending in self.queue if not pending.future.done())
            self._bytes = sum(len(pending.call.body) for pending in self.queue)
