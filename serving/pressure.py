"""Measures whether Python limits this process, and whether its node has room for another."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

import psutil

from serving import machine

_PROBE_SECONDS, _PROBES = 0.05, 40
_LATE_SECONDS = 0.0004  # A thread that wakes later than this has waited for the GIL.
_SATURATED = 0.7
BUSY = 0.85  # The share of a core at which one thread is the limit.
# A swap runs two sets of replicas at once.
_MEMORY_MARGIN = 3


class Room:
    """Each reading covers the time since the last, and is kept a while."""

    def __init__(self) -> None:
        self.cpus, self._room = machine.cpus(), 0
        self._at, self._idle = time.monotonic(), self._idle_seconds()

    def _idle_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        return sum(times[cpu].idle for cpu in os.sched_getaffinity(os.getpid()) if cpu < len(times))

    def read(self, needed: bool) -> int:
        """How many more processes like this one would find a core and memory, if needed."""
        if (now := time.monotonic()) - self._at > 0.5:
            idle = self._idle_seconds()
            room = int((idle - self._idle) / (now - self._at)) if needed else 0
            if room:  # Only then, since reading the free memory stalls calls for 2 ms.
                used = psutil.Process().memory_info()
                room = min(
                    room, machine.free_memory() // (_MEMORY_MARGIN * (used.rss - used.shared))
                )
            self._at, self._idle, self._room = now, idle, room
        return self._room


class GilProbe:
    def __init__(self, is_busy: Callable[[], object]) -> None:
        self._is_busy, self._late = is_busy, deque([False] * _PROBES, _PROBES)
        self._watching = False

    def is_saturated(self) -> bool:
        """Whether the GIL was nearly always taken lately. Call it every few seconds."""
        if not self._watching and self._is_busy():
            self._watching = True
            threading.Thread(target=self._watch, daemon=True).start()
        return sum(self._late) >= _SATURATED * _PROBES

    def _watch(self) -> None:
        idle = 0
        while idle < _PROBES:
            due = time.monotonic() + _PROBE_SECONDS
            time.sleep(_PROBE_SECONDS)
            late = time.monotonic() - due > _LATE_SECONDS
            idle = 0 if self._is_busy() else idle + 1
            self._late.append(late and idle < 3)
        self._watching = False


class ThreadLoad:
    """The share of a core that the calling thread has used since the last reading."""

    def __init__(self) -> None:
        self._at, self._used, self._share = time.monotonic(), time.thread_time(), 0.0

    def read(self) -> float:
        now, used = time.monotonic(), time.thread_time()
        if now - self._at > 0.5:
            self._share, self._at, self._used = (used - self._used) / (now - self._at), now, used
        return self._share
