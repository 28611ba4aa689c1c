"""Shadow and canary calls, and the evidence that they give."""

import random
from collections import deque
from functools import partial
from time import monotonic

from serving.core.calls import Call, Fate, Options, Reply
from serving.core.evidence import Evidence, Tally
from serving.core.record import SHADOW, WARM
from serving.core.routes import Experiment, Route, Table, pick
from serving.gateway import retry
from serving.gateway.dispatcher import Dispatcher
from serving.gateway.scheduler import Pending

_RECENT_CALLS, _RECENT_BYTES = 16, 4 << 20
_MAX_MIRRORED = 4  # In flight at once, for one candidate.
_MIRROR_SECONDS = 30.0
_WELL = Reply()


class Attempt(Pending):
    """One version's try at another call, which ends with it."""

    parent: Pending | None = None


def _non_finite(reply: Reply) -> bool:
    return bool(reply.extra and reply.extra.non_finite)


def _is_good(reply: Reply) -> bool:
    return not reply.code and not _non_finite(reply)


def _count(tally: Tally, reply: Reply, other: Reply | None = None) -> None:
    """A fault counts only if `other`, the other version's reply to the same call, lacks it."""
    tally.calls += 1
    if not reply.code:
        tally.time(reply.run_seconds)
    if other and not other.code:
        tally.errors += bool(reply.code)
        tally.non_finite += _non_finite(reply) and not _non_finite(other)


class Experiments:
    def __init__(self, dispatchers: dict[str, Dispatcher]) -> None:
        self._dispatchers = dispatchers
        self.evidence: dict[tuple[str, int], Evidence] = {}
        self._recent: dict[str, deque[tuple[str, memoryview]]] = {}
        self._warmed: set[str] = set()

    def apply(self, table: Table) -> None:
        """Replay recent calls on each new candidate."""
        self._recent = {
            name: self._recent.get(name, deque(maxlen=_RECENT_CALLS))
            for name, model in table.models.items()
            if model.remember_calls
        }
        self._warmed &= self._dispatchers.keys()
        for name, recent in self._recent.items():
            tried = table.models[name].experiment
            if tried and tried.stage == WARM and tried.route.instance not in self._warmed:
                self._warmed.add(tried.route.instance)
                for codec, body in recent:
                    call, now = Call(codec, body, Options(replay=True)), monotonic()
                    self._submit(tried.route, Pending(call, now + _MIRROR_SECONDS, _ignore), now)

    def remember(self, name: str, call: Call) -> None:
        if (recent := self._recent.get(name)) is not None and len(call.body) <= _RECENT_BYTES:
            recent.append((call.codec, call.body))

    def _submit(self, route: Route, pending: Pending, now: float) -> bool:
        dispatcher = self._dispatchers.get(route.instance)
        return bool(dispatcher and not dispatcher.submit(pending, now))

    def _evidence(self, experiment: Experiment) -> Evidence:
        key = experiment.route.instance, experiment.stage
        return self.evidence.get(key) or self.evidence.setdefault(key, Evidence())

    def try_canary(
        self, experiment: Experiment, route: Route, real: Pending, key: bytes
    ) -> Pending | None:
        """Send a call to the candidate, if it is in that one's share. Returns the attempt."""
        now, share = monotonic(), experiment.share
        # The two may have one version number.
        shares = {route.version: 1 - share, ~experiment.route.version: share}
        chosen = share >= 1 or (share > 0 and pick(shares, key) != route.version)
        if not (chosen and self._dispatchers[experiment.route.instance].pool.any_up(now)):
            return None
        # Time is kept for the serving version, which answers if the candidate fails.
        deadline = now + min((real.deadline - now) * 0.75, _MIRROR_SECONDS)
        call = retry.amend(Call(real.call.codec, real.call.body, real.call.options), judge=True)
        then = partial(self._canary_answered, experiment, route)
        attempt = Attempt(call, deadline, then, real.client, patient=False, parent=real)
        return attempt if self._submit(experiment.route, attempt, now) else None

    def _canary_answered(
        self, experiment: Experiment, route: Route, attempt: Attempt, reply: Reply
    ) -> None:
        real, serving = attempt.parent, self._dispatchers.get(route.instance)
        assert real
        if _is_good(reply):
            _count(self._evidence(experiment).candidate, reply)
            return real.end(reply)
        real.call = retry.for_another_version(attempt, reply)
        if not serving:
            return real.end(reply)
        then = partial(self._fell_back, experiment, reply)
        second = Attempt(real.call, real.deadline, then, real.client, parent=real)
        real.step = second
        if full := serving.submit(second, monotonic()):
            real.end(Reply.of_error(full))

    def _fell_back(
        self, experiment: Experiment, first: Reply, attempt: Attempt, second: Reply
    ) -> None:
        assert attempt.parent
        unrepeatable = second.fate is Fate.NOT_REPLAYED
        if first.fate in (Fate.ANSWERED, Fate.LOST) and (unrepeatable or not second.code):
            _count(self._evidence(experiment).candidate, first, _WELL if unrepeatable else second)
        attempt.parent.end(first if unrepeatable and not first.fate else second)

    def prepare(self, experiment: Experiment, call: Call) -> bool:
        """For a call to the serving version. Returns whether `observe` should see its reply."""
        if experiment.stage > SHADOW:
            retry.amend(call, judge=True)
        elif experiment.stage == SHADOW and random.random() < experiment.mirror_rate:
            retry.amend(call, judge=True, keep_outputs=True)
        else:
            return False
        return True

    def observe(self, experiment: Experiment, route: Route, call: Call, real: Reply) -> None:
        """Count the serving version's reply, or mirror its call. Only while nothing waits."""
        if experiment.stage > SHADOW and _is_good(real):
            return _count(self._evidence(experiment).serving, real)
        now, serving = monotonic(), self._dispatchers.get(route.instance)
        candidate = self._dispatchers.get(experiment.route.instance)
        if not (serving and candidate) or serving.is_behind(now):
            return
        if len(candidate.queue) + candidate.running < _MAX_MIRRORED:
            reference = real.extra.outputs if real.extra else {}
            options = Options(
                replay=True, judge=True, reference=reference, threshold=experiment.threshold
            )
            then = partial(self._mirrored, experiment, real)
            candidate.submit(
                Pending(Call(call.codec, call.body, options), now + _MIRROR_SECONDS, then), now
            )

    def _mirrored(self, experiment: Experiment, real: Reply, _: Pending, reply: Reply) -> None:
        evidence = self._evidence(experiment)
        if reply.fate is Fate.NOT_REPLAYED:
            evidence.skipped += experiment.stage == SHADOW
            _count(evidence.serving, real, _WELL)
        elif not reply.fate and not (reply.code and real.code):
            _count(evidence.serving, real, reply)
            if experiment.stage == SHADOW:
                _count(evidence.candidate, reply, real)
                evidence.add_differences(reply.extra.differences if reply.extra else {})


def _ignore(pending: Pending, reply: Reply) -> None:
    pass
