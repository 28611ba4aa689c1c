"""Two processes that watch each other, so that killing either one leaves nothing behind."""

import ctypes
import os
import select
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from serving.errors import CANNOT_START
from serving.logs import logger

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Parent:
    """The process that the user started, as its child sees it."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def wait(self) -> bool:
        """Blocks until it asks for a stop (True) or dies (False)."""
        select.select([self._pipe], [], [])
        return bool(os.read(self._pipe, 1))


def _end_descendants(leftovers: Sequence[Path]) -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.waitpid(-1, 0)
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def supervise(
    work: Callable[[Parent, Callable[..., None]], None], leftovers: Sequence[Path]
) -> int:
    """Run `work` in a child, and return its exit code. It ends by calling its second argument."""
    reading, writing = os.pipe()
    adopt_orphans = ctypes.CDLL(None).prctl
    adopt_orphans(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in _STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, lambda *_: os.write(writing, b"."))
    child = os.fork()
    if not child:
        os.setsid()  # Ctrl-C must not reach Ray's processes before accepted calls are done.
        os.close(writing)
        adopt_orphans(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

        ending = threading.Lock()

        def end(code: int, error: str = "") -> None:
            ending.acquire()  # For good: the first reason stands.
            if error:
                logger.error("%s", error)
            # As a fresh program: a Ray driver exits by itself the moment its raylet dies.
            os.execv(
                sys.executable,
                [sys.executable, "-P", "-m", __name__, str(code), *map(str, leftovers)],
            )

        try:
            work(Parent(reading), end)
        except BaseException:
            traceback.print_exc()
        end(1)
    while (ended := os.wait())[0] != child:
        pass  # As PID 1, every orphan is ours to reap.
    _end_descendants(leftovers)
    code = os.waitstatus_to_exitcode(ended[1])
    if code not in (0, CANNOT_START):
        logger.error("The server ended unasked: its Ray died, or it was killed.")
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    _end_descendants([Path(each) for each in sys.argv[2:]])
    sys.exit(int(sys.argv[1]))
