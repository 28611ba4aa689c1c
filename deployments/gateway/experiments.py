"""Shadow and canary calls, and the evidence that they give."""

import asyncio
import random
from collections import deque
from functools import partial
from time import monotonic

from deployments.gateway.dispatcher import Dispatcher
from serving.errors import Code, ServingError
from serving.lifecycle.evidence import Evidence, Tally
from serving.lifecycle.record import SHADOW, WARM
from serving.lifecycle.table import Experiment, ModelRoutes, Route, Table, pick
from serving.protocol.messages import JUDGE, NOT_REPLAYED, NOT_RUN, REPLAY, Call, Reply

_RECENT_CALLS, _RECENT_BYTES = 16, 4 << 20
_MAX_MIRRORED = 4  # In flight at once, for one candidate.
_MIRROR_SECONDS = 30.0


def _non_finite(reply: Reply) -> bool:
    return bool(reply.extra and reply.extra.non_finite)


def _is_good(reply: Reply) -> bool:
    return not reply.code and not _non_finite(reply)


def _says_nothing(reply: Reply) -> bool:
    """The call never reached the model, for reasons that are neither its nor the input's."""
    return reply.code < 0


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
        self._recent: dict[str, deque[tuple[int, memoryview]]] = {}
        self._warmed: set[str] = set()

    def apply(self, table: Table) -> None:
        remembering = [name for name, model in table.models.items() if model.remember_calls]
        self._recent = {
            name: self._recent.get(name, deque(maxlen=_RECENT_CALLS)) for name in remembering
        }
        self._warmed &= self._dispatchers.keys()
        for name in remembering:
            experiment = table.models[name].experiment
            if (
                experiment
                and experiment.stage == WARM
                and experiment.route.instance not in self._warmed
            ):
                self._warmed.add(experiment.route.instance)
                for method, body in self._recent[name]:
                    self._send(
                        experiment.route,
                        Call(0, method, REPLAY, 0.0, body),
                        monotonic() + _MIRROR_SECONDS,
                    )

    def _send(self, route: Route, call: Call, deadline: float) -> asyncio.Future[Reply]:
        try:
            return self._dispatchers[route.instance].ask(call, deadline)
        except (KeyError, ServingError):
            shed = asyncio.get_running_loop().create_future()
            shed.set_result(Reply(0, NOT_RUN, b""))
            return shed

    def _evidence(self, experiment: Experiment) -> Evidence:
        return self.evidence.setdefault((experiment.route.instance, experiment.stage), Evidence())

    async def run(
        self,
        name: str,
        model: ModelRoutes,
        route: Route,
        call: Call,
        key: bytes | None,
        deadline: float,
    ) -> Reply:
        """`key` is None for a call that named its version, and so may not go to the candidate."""
        if name in self._recent and len(call.body) <= _RECENT_BYTES:
            self._recent[name].append((call.method, call.body))
        experiment, serving = model.experiment, self._dispatchers[route.instance]
        if (
            not experiment
            or experiment.stage == WARM
            or experiment.route.instance == route.instance
        ):
            return await serving.ask(call, deadline)
        call.flags |= JUDGE
        shares = {route.version: 1 - experiment.share, experiment.route.version: experiment.share}
        shares = {version: share for version, share in shares.items() if share}
        chosen = key is not None and pick(shares, key) != route.version
        if chosen and self._dispatchers[experiment.route.instance].targets.any_up(monotonic()):
            return await self._canary(experiment, route, call, deadline)
        reply = await serving.ask(call, deadline)
        if _says_nothing(reply):
            return reply
        if experiment.stage > SHADOW and _is_good(reply):
            _count(self._evidence(experiment).serving, reply)
        elif experiment.stage > SHADOW or random.random() < experiment.mirror_rate:
            self._mirror(experiment, serving, call, reply)
        return reply

    def _mirror(self, experiment: Experiment, serving: Dispatcher, call: Call, real: Reply) -> None:
        """After the real call, and only while nothing waits."""
        candidate = self._dispatchers.get(experiment.route.instance)
        if (
            not candidate
            or serving.is_behind()
            or len(candidate.queue) + candidate.running >= _MAX_MIRRORED
        ):
            return
        copy = Call(0, call.method, REPLAY | JUDGE, 0.0, call.body, b"" if real.code else real.body)
        sent = self._send(experiment.route, copy, monotonic() + _MIRROR_SECONDS)
        sent.add_done_callback(partial(self._mirrored, experiment, real))

    def _mirrored(self, experiment: Experiment, real: Reply, sent: asyncio.Future[Reply]) -> None:
        reply, evidence = sent.result(), self._evidence(experiment)
        evidence.skipped += reply.code == NOT_REPLAYED
        if _says_nothing(reply) or (reply.code and real.code):
            return
        _count(evidence.serving, real, reply)
        if experiment.stage == SHADOW:
            _count(evidence.candidate, reply, real)
            evidence.add_differences(reply.extra.differences if reply.extra else {})

    async def _canary(
        self, experiment: Experiment, route: Route, call: Call, deadline: float
    ) -> Reply:
        """If the candidate fails, the client gets the serving version's answer."""
        now = monotonic()
        reply = await self._send(
            experiment.route, call, now + min((deadline - now) * 0.75, _MIRROR_SECONDS)
        )
        if _is_good(reply):
            _count(self._evidence(experiment).candidate, reply)
            return reply
        flags = call.flags if reply.code == NOT_RUN else call.flags | REPLAY
        if route.instance not in self._dispatchers:
            return reply
        call.flags = flags
        again = Call(0, call.method, flags, 0.0, call.body)
        second = await self._dispatchers[route.instance].ask(again, deadline)
        if second.code == NOT_REPLAYED:
            # It writes state, so there is no second opinion: only a server's fault counts.
            blameless = reply.code in (Code.OK, Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE)
            _count(
                self._evidence(experiment).candidate, reply, None if blameless else Reply(0, 0, b"")
            )
            return reply
        if not _says_nothing(reply) and not second.code:
            _count(self._evidence(experiment).candidate, reply, second)
        return second
