"""Keeps loading and housekeeping out of the way of calls.

On Linux a nice value and a set of CPUs belong to one thread, and are inherited by what it starts.
A nice value cannot be lowered again. It gives a call its share, but not at once: a thread that
wakes may wait for the kernel's next tick, often 4 ms. So such work also leaves one CPU alone.
"""

import ctypes
import os
import platform
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")
_LOADING_NICENESS = 10
_SHORT_SLICE_NANOSECONDS = 100_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # glibc has a function for it only from 2.41.
_SCHED_ATTR, _KEEP_POLICY = struct.Struct("IIQiIQQQ"), 8
_LIBC = ctypes.CDLL(None)
_thread = threading.local()


def all_but_one(cpus: set[int]) -> set[int]:
    return cpus - {min(cpus)} or cpus


def move_process(pid: int, cpus: set[int], only_from: set[int] | None = None) -> None:
    for thread in psutil.Process(pid).threads():
        with suppress(OSError):  # It has just ended.
            if only_from in (None, os.sched_getaffinity(thread.id)):
                os.sched_setaffinity(thread.id, cpus)


def set_prompt(pid: int, prompt: bool) -> None:
    """Give a process short time slices, or the usual ones. Its share of the CPU stays the same.

    From Linux 6.12, a thread with a shorter slice runs sooner after it wakes on a busy CPU.
    """
    number, nanoseconds = _SCHED_SETATTR.get(platform.machine()), _SHORT_SLICE_NANOSECONDS * prompt
    for thread in psutil.Process(pid).threads() if number else ():
        with suppress(OSError):  # It has just ended.
            nice = os.getpriority(os.PRIO_PROCESS, thread.id)
            values = _SCHED_ATTR.size, 0, _KEEP_POLICY, nice, 0, nanoseconds, 0, 0
            _LIBC.syscall(number, thread.id, _SCHED_ATTR.pack(*values), 0)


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
