"""Which models leave, and which must wait to load, so that all fit into --max_loaded_bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_LOADING = 8  # On demand, at once.
# Models that were called again keep this share of the memory against those called just once.
_HOT_SHARE = 0.8
_SETTLE_SECONDS = 0.5  # For the call that a model was loaded for to reach it.


@dataclass
class Usage:
    woken_at: float
    used_at: float
    calls: int = 0
    recent_calls: float = 0.0  # Each counts for less as it ages.


@dataclass(frozen=True)
class Resident:
    name: str
    size: int
    usage: Usage | None = None  # None for one that does not load on demand.
    started: bool = True  # It has begun to load.
    loading: bool = False
    stays: bool = False  # It is busy, stateful or in use by another model.


def plan(residents: Sequence[Resident], budget: int, now: float) -> tuple[list[str], list[str]]:
    """The models to unload, and those that may begin to load."""
    total = sum(each.size for each in residents if each.started)
    waiting = sorted(
        (e for e in residents if not e.started), key=lambda e: e.usage.woken_at if e.usage else 0
    )
    is_full = total + sum(each.size for each in waiting) > budget
    hot, cold = _victims(residents, budget, now) if is_full else ([], [])
    leaving, starting = list[str](), list[str]()
    slots = MAX_LOADING - sum(each.loading for each in residents if each.usage)
    for each in [None, *waiting[: max(slots, 0)]]:
        needed = each.size if each else 0
        if each and total + needed - sum(victim.size for victim in hot + cold) > budget:
            continue  # Nothing leaves for one that would not fit anyway.
        while (hot or cold) and total + needed > budget:
            leaving.append((victim := (cold or hot).pop()).name)
            total -= victim.size
        if each:
            starting.append(each.name)
            total += needed
            hot.clear()  # This one will soon be free to leave instead.
    return leaving, starting


def _victims(
    residents: Sequence[Resident], budget: int, now: float
) -> tuple[list[Resident], list[Resident]]:
    """The hot ones and the cold ones that may leave. In each, the first to leave comes last."""
    used = [(each.usage, each) for each in residents if each.usage and each.started]
    hot, cold, room = list[Resident](), list[Resident](), budget * _HOT_SHARE
    for usage, each in sorted(used, key=lambda pair: pair[0].used_at, reverse=True):
        is_hot = usage.calls > 1 and (room := room - each.size) >= 0
        if not (
            each.stays
            or each.loading
            or (not usage.calls and now - usage.used_at < _SETTLE_SECONDS)
        ):
            (hot if is_hot else cold).append(each)
    # One that was just called once will soon be free to leave, and a hot one must not go instead.
    soon = any(
        each.loading or (not usage.calls and not each.stays and each not in cold)
        for usage, each in used
    )
    return [] if soon else hot, cold
