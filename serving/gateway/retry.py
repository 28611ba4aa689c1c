"""Every rule about sending a call again."""

from enum import Enum, auto

import msgspec

from serving.core.calls import Call, Fate, Options, Reply, Turn
from serving.errors import Code, ServingError
from serving.gateway.scheduler import Pending

# A call that only waited while others crashed its replica gives up after this many.
_MAX_LOSSES = 8
_CRASHED = "The replica died twice during this call, the second time with no other call in it."
_WRITES = "The replica died during this call. It writes state, so it was not tried again."
_UNSTABLE = "The version's replicas keep dying."


class Next(Enum):
    RESEND = auto()  # To the same version.
    REROUTE = auto()  # By the present routing table.
    FINISH = auto()


def amend(call: Call, **options: object) -> Call:
    call.options = msgspec.structs.replace(call.options or Options(), **options)
    return call


def has_turn(call: Call) -> bool:
    return bool(call.options and call.options.turn is Turn.HELD)


def after(pending: Pending, reply: Reply) -> tuple[Next, Reply]:
    """What follows an attempt that was not answered. It amends the call for its next one."""
    call = pending.call
    match reply.fate:
        case Fate.LOST if has_turn(call):
            return _give_up(_CRASHED)
        case Fate.LOST if pending.losses >= _MAX_LOSSES:
            return _give_up(_UNSTABLE)
        case Fate.LOST:
            pending.losses += 1
            amend(call, replay=True, turn=Turn.WANTED)
        case Fate.NOT_REPLAYED:
            return _give_up(_WRITES) if pending.losses else (Next.FINISH, reply)
        case Fate.RETIRED:
            return Next.REROUTE, reply
        case _ if has_turn(call):
            amend(call, turn=Turn.WANTED)
    return Next.RESEND, reply


def _give_up(why: str) -> tuple[Next, Reply]:
    return Next.FINISH, Reply.of_error(ServingError(Code.UNAVAILABLE, why))


def for_another_version(attempt: Pending, reply: Reply) -> Call:
    """A copy of a call that a canary did not answer well. If it ran, it must not write again."""
    call = attempt.call
    copy = amend(Call(call.codec, call.body, call.options), turn=Turn.SHARED)
    return amend(copy, replay=True) if attempt.losses or not reply.fate else copy
