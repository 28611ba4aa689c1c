"""One version's queue, and which of its calls go as the next message. It has no loop or clock."""

from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec

from serving.core.calls import MESSAGE_REPLY_BYTES, PATIENCE_SECONDS, Batching, Call, Reply, Turn

_MESSAGE_SECONDS = 0.02
_MESSAGE_BYTES, _JOINED_BYTES, _BATCH_BYTES = 256 << 10, 1 << 20, 256 << 20
# Where slow calls gain by running as one, a message may take this long, to hold this many.
_JOINED_SECONDS, _JOINED_CALLS = 0.2, 16
_GPU_CALLS = 64
_APART_SECONDS = 60.0  # After a replica has found that they do not.
_FIRST_BATCH_CALLS = 16  # Until the size of the replies is known.
READS_AT_ONCE = SimpleNamespace(congested=False)


class Pending(msgspec.Struct):
    """A call that waits for one version."""

    call: Call
    deadline: float
    then: Callable[[Any, Reply], object] | None  # Gets this and its reply. None once it has ended.
    client: Any = READS_AT_ONCE  # While that is `congested`, the call is not sent.
    queued_at: float = 0.0
    patient: bool = True  # It waits while the version has no replica.
    losses: int = 0  # Of replicas that had it.
    step: Any = None  # What is being done for it while it is in no queue. It can be cancelled.
    replica: str = ""  # The only one that can answer it, which holds its stream.

    def end(self, reply: Reply) -> None:
        if then := self.then:
            self.then = None
            then(self, reply)

    def cancel(self) -> None:
        self.then = None
        if self.step:
            self.step.cancel()


class Scheduler:
    def __init__(self) -> None:
        self.queue: deque[Pending] = deque()
        self.parked: list[Pending] = []  # Their clients are behind with reading replies.
        self.expired: list[Pending] = []  # For the owner to end.
        self.bytes = 0
        self.batching: Batching | None = None
        self.automatic = self.on_gpu = False
        self.apart_until = 0.0
        self.seconds_per_call = PATIENCE_SECONDS / 2
        self.rows_per_call = 1.0
        self._calls_per_message, self._calls_by_size = 1, _FIRST_BATCH_CALLS
        self._alone_until = 0.0
        self._weight = 1.0  # Of the next measurement.

    def put_back(self, pending: Pending) -> None:
        self.queue.appendleft(pending)
        self.bytes += len(pending.call.body)

    def message_size(self, now: float) -> int:
        """The most calls that the next message should have."""
        if batching := self.batching:
            size = int(batching.run_rows / self.rows_per_call) or 1
        elif now <= self._alone_until:
            size = 1
        else:
            size = self._calls_per_message
            if size < _GPU_CALLS and self.joins(now):
                most = _GPU_CALLS if self.on_gpu else _JOINED_CALLS
                size = max(size, min(most, int(_JOINED_SECONDS / self.seconds_per_call)))
        return size if size < self._calls_by_size else self._calls_by_size

    def joins(self, now: float) -> bool:
        """Whether a message's calls are likely to run as one, though nobody asked for batching."""
        return self.automatic and now > self.apart_until

    def found_apart(self, now: float) -> None:
        self.apart_until = now + _APART_SECONDS

    def wait_for_fuller_batch(self, size: int, now: float) -> float:
        """How much longer, while another batch is running."""
        if not self.batching or len(self.queue) >= size:
            return 0.0
        return max(self.queue[0].queued_at + self.batching.timeout_seconds - now, 0.0)

    def take(self, size: int, now: float, replica: str = "") -> dict[int, Pending]:
        """The calls of the next message, by their index in it."""
        taken: dict[int, Pending] = {}
        large = self.batching or (self.on_gpu and self.automatic)
        queue, room = self.queue, _JOINED_BYTES if self.joins(now) else _MESSAGE_BYTES
        room = _BATCH_BYTES if large else room
        while queue and len(taken) < size and room > 0:
            pending = queue.popleft()
            call = pending.call
            if pending.client.congested and pending.then:
                self.parked.append(pending)
                continue
            alone = call.options and (call.options.turn is not Turn.SHARED or pending.replica)
            if alone and (taken or pending.replica not in ("", replica)):
                queue.appendleft(pending)
                break
            self.bytes -= (length := len(call.body))
            if pending.deadline <= now or not pending.then:
                self.expired.append(pending)
                continue
            call.index, call.seconds_left = len(taken), pending.deadline - now
            taken[call.index], room = pending, 0 if alone else room - length
        return taken

    def sweep(self, now: float) -> None:
        """Take out the calls that have expired or been abandoned, and unpark the others."""
        if self.parked:
            self.queue.extendleft(reversed([p for p in self.parked if not p.client.congested]))
            self.parked = [each for each in self.parked if each.client.congested]
        self.expired += self.remove(lambda each: each.deadline <= now or not each.then)

    def remove(self, test: Callable[[Pending], bool]) -> list[Pending]:
        if removed := [each for each in (*self.queue, *self.parked) if test(each)]:
            gone = set(map(id, removed))
            kept = [each for each in self.queue if id(each) not in gone]
            self.queue.clear()
            self.queue += kept
            self.parked = [each for each in self.parked if id(each) not in gone]
            self.bytes -= sum(len(each.call.body) for each in removed)
        return removed

    def learn(self, replies: Sequence[Reply], now: float) -> None:
        total, size, rows = 0.0, 1, 0
        for reply in replies:
            total, size, rows = (
                total + reply.work_seconds,
                size + len(reply.body),
                rows + reply.rows,
            )
        count, usual = len(replies), self.seconds_per_call
        seconds = total / count
        if seconds > 4 * usual and self._weight < 1:
            if total > 2 * PATIENCE_SECONDS:
                # A model with slow and fast calls: for a while, none shares a message.
                self._alone_until = now + 2
            seconds = 4 * usual  # It may only be that the kernel interrupted it.
        self.seconds_per_call += self._weight * (seconds - usual)
        self.rows_per_call += self._weight * (rows / count - self.rows_per_call)
        self._calls_per_message = int(_MESSAGE_SECONDS / (self.seconds_per_call + 1e-6)) or 1
        self._calls_by_size = MESSAGE_REPLY_BYTES * count // size or 1
        self._weight = 0.1
