"""Two processes that watch each other, so that killing either one leaves nothing behind."""

import ctypes
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from serving.errors import CANNOT_START, ServingError, describe
from serving.logs import logger

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LEAVING = threading.Lock()  # Taken for good, so that the first reason to leave stands.


@dataclass(frozen=True)
class Child:
    """The second process, as it sees itself. Its parent is the one that the user started."""

    pipe: int  # Gets a byte for each of the parent's stop signals.
    leftovers: Sequence[Path]

    def wait(self) -> None:
        """Blocks until the parent asks for a stop, or dies."""
        select.select([self.pipe], [], [])

    def take_request(self) -> bool:
        """Like `wait`, and returns whether the parent asked."""
        self.wait()
        return bool(os.read(self.pipe, 1))

    def run(self, work: Callable[[], object]) -> NoReturn:
        """End the process after `work`, or with its error."""
        try:
            work()
        except BaseException as error:
            self.end(
                CANNOT_START, error.message if isinstance(error, ServingError) else describe(error)
            )
        logger.info("Stopped")
        self.end(0)

    def end(self, code: int, error: str = "") -> NoReturn:
        # As a fresh program: a Ray driver exits by itself the moment its raylet dies.
        self.become(__name__, str(code), *map(str, self.leftovers), error=error)

    def become(self, module: str, *arguments: str, error: str = "") -> NoReturn:
        _LEAVING.acquire()
        if error:
            logger.error("%s", error)
        os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


def _end_descendants(leftovers: Sequence[Path]) -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.waitpid(-1, 0)
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def supervise(work: Callable[[Child], None], leftovers: Sequence[Path]) -> int:
    """Run `work` in a child, and return its exit code."""
    reading, writing = os.pipe()
    adopt_orphans = ctypes.CDLL(None).prctl
    adopt_orphans(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in _STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, lambda *_: os.write(writing, b"."))
    pid = os.fork()
    if not pid:
        os.setsid()  # Ctrl-C must not reach Ray's processes before accepted calls are done.
        os.close(writing)
        adopt_orphans(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        child = Child(reading, leftovers)
        child.run(lambda: work(child))
    while (ended := os.wait())[0] != pid:
        pass  # As PID 1, every orphan is ours to reap.
    _end_descendants(leftovers)
    code = os.waitstatus_to_exitcode(ended[1])
    if code not in (0, CANNOT_START):
        logger.error("The server ended unasked: its Ray died, or it was killed.")
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    _end_descendants([Path(each) for each in sys.argv[2:]])
    sys.exit(int(sys.argv[1]))
