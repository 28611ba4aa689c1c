"""Sends one version's queued calls to its replicas, and hands out the replies."""

import asyncio
from collections.abc import Callable
from time import monotonic

from serving.config.settings import Listener
from serving.core.calls import PATIENCE_SECONDS, TIMED_OUT, Fate, Message, Reply, Turn
from serving.core.reports import Stuck
from serving.core.routes import Route
from serving.errors import Code, ServingError
from serving.gateway import admission, retry
from serving.gateway.pinned import OpenStream
from serving.gateway.pool import Pool, Transports
from serving.gateway.scheduler import Pending, Scheduler
from serving.transport.lanes import Lane

_SWEEP_SECONDS = 0.025
# A call without a deadline still gives up when no replica appears.
_MAX_WAIT_SECONDS = 900.0
_STUCK_SECONDS = 5.0  # After its last caller has left, unless the model is that slow anyway.
_LATE = ServingError(Code.DEADLINE_EXCEEDED, "The model did not answer in time.")
_NO_REPLICA = ServingError(Code.UNAVAILABLE, "No replica of the version is running.")
_STREAM_LOST = ServingError(Code.UNAVAILABLE, "The stream was lost with its replica.")
# Is told of the instance whose replica died during a call, and whether that call ran alone.
OnLoss = Callable[[str, bool], None]


class Dispatcher:
    def __init__(
        self, route: Route, transports: Transports, listener: Listener, on_loss: OnLoss
    ) -> None:
        self.pool, self.scheduler = Pool(self, transports), Scheduler()
        self.queue = self.scheduler.queue
        self.running = self.peak = 0
        self.model = ""
        self.retired = False  # It has left the routing table.
        self.streams: set[OpenStream] = set()
        self.batch_waits: list[float] = []
        self.batches: list[tuple[int, int]] = []
        self._listener, self._on_loss = listener, on_loss
        self._loop = asyncio.get_running_loop()
        self._held = 0  # The size of the batch that is being waited for.
        self._crowded = self._sweeping = False
        self.update(route)

    def update(self, route: Route) -> None:
        self.route, self.scheduler.batching, self._held = route, route.batching, 0
        self.scheduler.automatic, self.scheduler.on_gpu = route.automatic, route.on_gpu
        self.pool.update(route)
        self._dispatch()

    def submit(self, pending: Pending, now: float) -> ServingError | None:
        """Returns why the call is refused, if it is."""
        scheduler = self.scheduler
        if (self.queue or scheduler.bytes) and (
            full := admission.refusal(scheduler, len(pending.call.body), self._listener)
        ):
            return full
        self.enqueue(pending, now)
        return None

    def enqueue(self, pending: Pending, now: float) -> None:
        scheduler, queue = self.scheduler, self.queue
        pending.queued_at, scheduler.bytes = now, scheduler.bytes + len(pending.call.body)
        queue.append(pending)
        if len(queue) == 1:
            if not self._sweeping:
                self._sweeping = True
                self._loop.call_later(_SWEEP_SECONDS, self._sweep)
            if self._crowded or self.running:
                self._loop.call_soon(self._dispatch)  # The calls that arrived with it join it.
            else:
                self._dispatch()
        elif self._held and len(queue) >= self._held:
            self._dispatch()

    def is_in_use(self) -> bool:
        return bool(self._sweeping or self.streams)

    def is_behind(self, now: float) -> bool:
        return bool(self.queue) and now - self.queue[0].queued_at > PATIENCE_SECONDS

    def _dispatch(self) -> None:
        scheduler, queue, batching = self.scheduler, self.queue, self.route.batching
        if len(queue) + self.running > self.peak:
            self.peak = len(queue) + self.running
        while queue:
            now = monotonic()
            size = scheduler.message_size(now)
            if (replica := queue[0].replica) and not self.pool.is_up(replica, now):
                self._loop.call_soon(queue.popleft().end, Reply.of_error(_STREAM_LOST))
                continue
            if batching and not replica and self._holds_back(size, now):
                return
            if not (lane := self.pool.take(now, scheduler.seconds_per_call, replica)):
                return
            waiting = scheduler.take(
                size if batching or size < lane.most_calls else lane.most_calls, now, lane.replica
            )
            if not waiting:
                self.pool.release(lane)
                continue
            if batching:
                self.batch_waits += [now - pending.queued_at for pending in waiting.values()]
            self.running += len(waiting)
            self._crowded = self.running > 1
            lane.waiting, lane.sent_at, lane.abandoned_at = waiting, now, 0.0
            calls = [pending.call for pending in waiting.values()]
            lane.send(Message(self.route.instance, calls, batching, scheduler.automatic))

    def _holds_back(self, size: int, now: float) -> bool:
        """For a fuller batch, which a call on an idle replica never waits for."""
        wait = self.scheduler.wait_for_fuller_batch(size, now) if self.running else 0
        if wait and not self._held:
            self._loop.call_later(wait + 0.0005, self._dispatch)
        self._held = size if wait else 0
        return bool(wait)

    def answered(self, lane: Lane, replies: list[Reply]) -> None:
        waiting, version, finished, answers = lane.waiting, self.route.version, [], []
        if replies[0].fate is Fate.HAS_TURN:
            return self._use_turn(lane)
        self.running, sent_at = self.running - len(replies), lane.sent_at
        for reply in replies:
            pending = waiting.pop(reply.index)
            if not reply.fate:
                reply.version, reply.queue_seconds = version, sent_at - pending.queued_at
                finished.append((pending, reply))
                answers.append(reply)
                if reply.extra:
                    self.batches += reply.extra.batches
                    if reply.extra.ticket and not pending.replica:
                        reply.stream = OpenStream(self, lane.replica, reply.extra.ticket, reply)
                    if reply.extra.apart:
                        self.scheduler.found_apart(monotonic())
                continue
            if reply.fate is Fate.NOT_LOADED:
                self.pool.mark_down(lane, monotonic())
            finished += self._try_again(pending, reply)
        if not waiting:
            self.pool.release(lane)
        try:
            if self.queue:
                self._dispatch()  # First, so that the replica works meanwhile.
        finally:
            self._deliver(finished)
        if answers and answers[0].run_seconds:
            self.scheduler.learn(answers, monotonic())

    def _use_turn(self, lane: Lane) -> None:
        (pending,) = lane.waiting.values()
        call = retry.amend(pending.call, turn=Turn.HELD)
        # If it has been abandoned, this only ends the turn.
        call.seconds_left = pending.deadline - monotonic() if pending.then else -1
        lane.send(Message(self.route.instance, [call], self.route.batching))

    def _try_again(self, pending: Pending, reply: Reply) -> list[tuple[Pending, Reply]]:
        """Returns the call with its last reply, unless it has been queued again."""
        if pending.replica:
            return [(pending, Reply.of_error(_STREAM_LOST))]
        step, reply = retry.after(pending, reply)
        if step is not retry.Next.RESEND:
            return [(pending, reply)]
        self.scheduler.put_back(pending)
        return []

    def _deliver(self, finished: list[tuple[Pending, Reply]]) -> None:
        for pending, reply in finished:
            if then := pending.then:
                pending.then = None
                try:
                    then(pending, reply)
                except Exception as error:  # The other callers still get theirs.
                    context = {"message": "A reply was not sent.", "exception": error}
                    self._loop.call_exception_handler(context)
            if reply.stream and not reply.stream.claimed:
                reply.stream.close()

    def lost(self, lane: Lane) -> None:
        waiting, lane.waiting, finished = list(lane.waiting.values()), {}, []
        self.pool.discard(lane, monotonic())
        self.running -= len(waiting)
        if waiting:
            self._on_loss(self.route.instance, retry.has_turn(waiting[0].call))
        for pending in reversed(waiting):
            finished += self._try_again(pending, Reply.unanswered(Fate.LOST))
        self._loop.call_soon(self._dispatch)
        self._loop.call_soon(self._deliver, finished)

    def _sweep(self) -> None:
        """Ends the calls that expired or were abandoned. Runs while there are any calls."""
        now, scheduler = monotonic(), self.scheduler
        self._sweeping = bool(self.queue or scheduler.parked or self.running)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        scheduler.sweep(now)
        expired, scheduler.expired = scheduler.expired, []
        ended = [(each, Reply.of_error(TIMED_OUT)) for each in expired if each.then]
        busy = self.pool.busy_lanes()
        for lane in busy:
            late = (each for each in lane.waiting.values() if each.then and each.deadline <= now)
            ended += [(each, Reply.of_error(_LATE)) for each in late]
        replaced = self.retired and busy and all(lane.abandoned_at for lane in busy)
        if (self.queue or scheduler.parked) and (replaced or not self.pool.any_up(now)):
            ended += self._strand(now)
        self._dispatch()
        self._deliver(ended)

    def _strand(self, now: float) -> list[tuple[Pending, Reply]]:
        if self.retired:
            unpinned = self.scheduler.remove(lambda each: not each.replica)
            return [(each, Reply.unanswered(Fate.RETIRED)) for each in unpinned]
        self.pool.search()
        overdue = self.scheduler.remove(lambda each: now - each.queued_at > _MAX_WAIT_SECONDS)
        return [(each, Reply.of_error(_NO_REPLICA)) for each in overdue] + [
            (each, Reply.unanswered(Fate.LOST if each.losses else Fate.RETIRED))
            for each in self.scheduler.remove(lambda each: not each.patient)
        ]

    def survey(self, now: float) -> tuple[int, Stuck]:
        """The calls that are queued or running, and the runs that outlast theirs."""
        limit, stuck = max(_STUCK_SECONDS, 3 * self.scheduler.seconds_per_call), []
        for lane in self.pool.busy_lanes():
            if not any(each.then for each in lane.waiting.values()):
                lane.abandoned_at = lane.abandoned_at or now
                stuck += [lane] * (now - lane.abandoned_at > limit)
        calls = len(self.queue) + len(self.scheduler.parked) + self.running + len(self.streams)
        return calls - sum(len(lane.waiting) for lane in stuck), self.pool.weigh(stuck, now)
