"""Keeps loading and housekeeping out of the way of calls.

On Linux a nice value and a set of CPUs belong to one thread, and are inherited by what it starts.
A nice value cannot be lowered again. It gives a call its share, but not at once: a thread that
wakes may wait for the kernel's next tick, often 4 ms. So such work also leaves one CPU alone.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")
_LOADING_NICENESS = 10
_thread = threading.local()


def all_but_one(cpus: set[int]) -> set[int]:
    return cpus - {min(cpus)} or cpus


def move_process(pid: int, cpus: set[int], only_from: set[int] | None = None) -> None:
    for thread in psutil.Process(pid).threads():
        with suppress(OSError):  # It has just ended.
            if only_from in (None, os.sched_getaffinity(thread.id)):
                os.sched_setaffinity(thread.id, cpus)


def at_low_priority(work: Callable[[], T]) -> T:
    allowed = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as normal, ThreadPoolExecutor(1) as low:
        normal.submit(int).result()  # Starts its thread from this one.

        def lowered() -> T:
            _thread.normal = normal
            os.nice(_LOADING_NICENESS)
            os.sched_setaffinity(0, all_but_one(allowed))
            return work()

        result = low.submit(lowered).result()
    move_process(os.getpid(), allowed, all_but_one(allowed))  # Threads that the work has left.
    return result


def at_normal_priority(work: Callable[[], T]) -> T:
    """For the part of a load that starts threads which will serve."""
    normal: ThreadPoolExecutor | None = getattr(_thread, "normal", None)
    return normal.submit(work).result() if normal else work()
