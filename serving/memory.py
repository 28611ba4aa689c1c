"""What glibc's malloc is asked to do."""

import ctypes
import gc
import mmap
import time
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_LIBRARY_BYTES = 8 << 20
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


def unmap_start_up_code() -> None:
    """Unmap the pages of large libraries. Those that calls need come back from the page cache.

    Most were read only to start TensorFlow, yet count as a container's working set.
    """
    header, clean = "", []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if ":" not in line.partition(" ")[0]:
            header = line
        elif line.startswith("Anonymous:") and line.split()[1] == "0" and ".so" in header:
            clean.append(header.split())
    for span, permissions, *_ in clean:  # No page of these has been written to.
        start, end = (int(each, 16) for each in span.split("-"))
        if permissions in ("r-xp", "r--p") and end - start > _LARGE_LIBRARY_BYTES:
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
