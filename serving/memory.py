"""What glibc's malloc is asked to do."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_memory() -> None:
    """A load frees several times what it keeps, and malloc would hold on to that."""
    gc.collect()
    _LIBC.malloc_trim(0)


def keep_buffers() -> None:
    """Otherwise each large body gets fresh pages, and their faults cost as much as parsing it."""
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
