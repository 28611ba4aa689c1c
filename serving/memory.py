"""What glibc's malloc is asked to do."""

import ctypes
import gc
import time

import psutil

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _TRIM_SECONDS = 64 << 20, 3.0


def return_memory() -> None:
    """A load frees several times what it keeps, and malloc would hold on to that."""
    gc.collect()
    _LIBC.malloc_trim(0)


class Trimmer:
    """Gives back what a burst of large calls has left free inside malloc's heaps."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._usual, self._next_at = self._process.memory_info().rss, 0.0

    def trim_if_grown(self) -> None:
        if time.monotonic() > self._next_at:
            self._next_at = time.monotonic() + _TRIM_SECONDS
            if self._process.memory_info().rss > self._usual + _KEPT_BYTES:
                _LIBC.malloc_trim(0)


def keep_buffers() -> None:
    """Otherwise each large body gets fresh pages, and their faults cost as much as parsing it."""
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
