"""Chooses how each run goes: a lone call may use every core, and calls under load share them."""

from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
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

    `alone` starts with one that may use every core. When each core has a call, the ways that use
    one thread are compared by their CPU time, which leaves out waits for the GIL and for a core.
    """
    choices: dict[tuple[int, bool, bool], Choice] = {}  # By the first input's magnitude, and load.
    lone_runs, single = _LONE_RUNS, [each for each in alone if each.one_thread]

    def call(values: Sequence[Tensor]) -> list[Tensor]:
        nonlocal lone_runs
        lone_runs = 0 if len(BUSY_THREADS) > 1 else lone_runs + 1
        others, size = lone_runs < _LONE_RUNS, values[0].size.bit_length() if values else 0
        share = cpus // (len(BUSY_THREADS) or 1) or 1
        full = others and share == 1 and len(single) > 1
        ways, clock = (single, thread_time) if full else (busy if others else alone, perf_counter)
        if not (choice := choices.get(key := (size, others, full))):
            handicaps = [1 if each.one_thread else _THREADS_HANDICAP for each in ways]
            choice = choices[key] = Choice(handicaps)
        timed, number = choice.rest <= 0, choice.pick()
        run, one_thread = ways[number]
        limit_op_threads(1 if one_thread else share)
        started = clock()
        results = run(values)
        seconds, count = clock() - started, values and values[0].size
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
