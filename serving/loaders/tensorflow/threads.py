"""Chooses how each run goes: a lone call may use every core, and calls under load share them."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from serving.choice import Choice
from serving.core.tensors import Tensor
from serving.loaders.base import BUSY_THREADS
from serving.loaders.tensorflow.runtime import Compiled, limit_op_threads

_LONG_SECONDS = 0.01  # For a lone run that takes longer, one thread is not tried.
_LONE_RUNS = 3  # In a row, before the load counts as gone. One may only fall between two others.
_THREADS_HANDICAP = 1.05  # One thread leaves the other cores free.


class Way(NamedTuple):
    run: Compiled
    one_thread: bool


def adapt(alone: Sequence[Way], busy: Sequence[Way], cpus: int) -> Compiled:
    """Times each way on real calls, since waking a thread costs more than a loop would show.

    `alone` starts with one that may use every core.
    """
    choices: dict[int, Choice] = {}  # By the magnitude of the first input; negative under load.
    lone_runs = _LONE_RUNS

    def call(values: Sequence[Tensor]) -> list[Tensor]:
        nonlocal lone_runs
        lone_runs = 0 if len(BUSY_THREADS) > 1 else lone_runs + 1
        others, size = lone_runs < _LONE_RUNS, values[0].size.bit_length() if values else 0
        ways, key = (busy, ~size) if others else (alone, size)
        if not (choice := choices.get(key)):
            handicaps = [1 if each.one_thread else _THREADS_HANDICAP for each in ways]
            choice = choices[key] = Choice(handicaps)
        timed, number = choice.rest <= 0, choice.pick()
        run, one_thread = ways[number]
        limit_op_threads(1 if one_thread else cpus // (len(BUSY_THREADS) or 1) or 1)
        started = perf_counter()
        results = run(values)
        seconds, count = perf_counter() - started, values and values[0].size
        if not timed:  # Other processes may have taken the cores that it was chosen with.
            choice.watch(seconds / (count or 1))
            return results
        choice.record(number, seconds / (count or 1))
        if seconds > _LONG_SECONDS and not (number or others):
            for slow in (n for n, each in enumerate(ways) if each.one_thread):
                choice.rule_out(slow)
        return results

    return call


def ways_of(make: Callable[..., Compiled], pooled: bool, limited: bool) -> list[Way]:
    """TensorFlow's. `pooled` adds running ops side by side, and `limited` adds one thread."""
    inline = make()
    more = [Way(make(inline=False), False)] if pooled else []
    return [Way(inline, False), *[Way(inline, True)] * limited, *more]
