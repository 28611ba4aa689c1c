"""Looks after a server on a Ray of its own, once that has been started.

The process that started Ray becomes this program, which needs a fifth of a Ray driver's memory.
"""

import asyncio
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from deployments.cli.follow import Following, follow, stop_when_asked
from deployments.cli.supervise import Child
from deployments.watcher_calls import WatcherClient, by_socket
from serving import logs
from serving.core.progress import Progress
from serving.errors import ServingError

_TRIM_SECONDS = 30.0
_MAX_LOG_FILES, _MAX_LOG_BYTES = 200, 100 << 20


@dataclass(frozen=True)
class Handover:
    child: Child
    following: Following
    folder: Path  # Ray's.
    log: int  # The descriptor of the user's standard error.
    log_format: str


def become(handover: Handover) -> NoReturn:
    """From the thread that started Ray, since Ray's processes end with that thread."""
    for descriptor in (handover.child.pipe, handover.log):
        os.set_inheritable(descriptor, True)
    (path := handover.folder / "handover").write_bytes(pickle.dumps(handover))
    handover.child.become(__name__, str(path))


def trim_logs(folder: Path) -> None:
    """Each replica that ever ran leaves files. The oldest go."""
    with suppress(OSError):
        paths = (path for path in folder.glob("session_latest/logs/**/*") if path.is_file())
        newest_first = sorted(
            ((p.stat().st_mtime, p.stat().st_size, p) for p in paths), reverse=True
        )
        room = _MAX_LOG_BYTES
        for count, (_, size, path) in enumerate(newest_first):
            if (room := room - size) < 0 or count >= _MAX_LOG_FILES:
                os.truncate(path, 0)  # It may still be open.
                path.unlink()
        if (folder / "ray.log").stat().st_size > _MAX_LOG_BYTES // 10:
            os.truncate(folder / "ray.log", 0)


def _trim_forever(folder: Path) -> None:
    while True:
        time.sleep(_TRIM_SECONDS)
        trim_logs(folder)


def _end_with_ray(child: Child) -> None:
    """Also reaps the orphans, which come to this process."""
    with suppress(psutil.Error, ChildProcessError):
        children = psutil.Process().children()
        core = [each.pid for each in children if each.name() in ("raylet", "gcs_server")]
        while len(core) == 2 and os.wait()[0] not in core:
            pass
    child.end(1)


async def _follow(handover: Handover) -> None:
    stop = stop_when_asked(handover.child, handover.following.stop_seconds)
    watcher = WatcherClient(partial(by_socket, handover.folder))

    async def ask(announced: bool) -> Progress:
        try:
            progress: Progress = await watcher("progress", announced, seconds=5)
        except ServingError:  # It is starting again.
            return await asyncio.sleep(0.1, Progress())
        return progress

    async def pass_on_stop() -> None:
        await asyncio.to_thread(stop.wait)
        while True:  # A watcher that has started again must be told again.
            with suppress(ServingError):
                await watcher("stop", seconds=5)
            await asyncio.sleep(1)

    passing_on = asyncio.create_task(pass_on_stop())
    await follow(handover.following, ask)
    passing_on.cancel()


def _monitor(handover: Handover) -> NoReturn:
    child, inherited = handover.child, set(map(int, os.listdir("/proc/self/fd")))
    # Ray takes its driver for alive while the driver's sockets are open.
    for descriptor in inherited - {0, 1, 2, child.pipe, handover.log}:
        with suppress(OSError):
            os.close(descriptor)
    logs.configure(handover.log_format, os.fdopen(handover.log, "w"))
    for job in partial(_end_with_ray, child), partial(_trim_forever, handover.folder):
        threading.Thread(target=job, daemon=True).start()
    child.run(lambda: asyncio.new_event_loop().run_until_complete(_follow(handover)))


if __name__ == "__main__":
    _monitor(pickle.loads(Path(sys.argv[1]).read_bytes()))
