"""Loading at low priority, so that models which are serving keep their latency.

On Linux a nice value belongs to one thread, is inherited by the threads it starts, and cannot be
lowered again.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_LOADING_NICENESS = 10
_thread = threading.local()


def at_low_priority(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as normal, ThreadPoolExecutor(1) as low:
        normal.submit(int).result()  # Starts its thread from this one.

        def lowered() -> T:
            _thread.normal = normal
            os.nice(_LOADING_NICENESS)
            return work()

        return low.submit(lowered).result()


def at_normal_priority(work: Callable[[], T]) -> T:
    """For the part of a load that starts threads which will serve."""
    normal: ThreadPoolExecutor | None = getattr(_thread, "normal", None)
    return normal.submit(work).result() if normal else work()
