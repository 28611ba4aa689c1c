"""Shows a running server's log, and stops the server when asked."""

import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from deployments.cli.supervise import Child
from serving.core.progress import Progress
from serving.errors import unusable
from serving.logs import logger


@dataclass(frozen=True)
class Following:
    announcement: list[str]  # For when the ports open.
    waits_for_models: bool
    stop_seconds: float


def stop_when_asked(child: Child, seconds: float) -> threading.Event:
    """The event is set at the first signal. A second one, or `seconds` more, ends the process."""
    stop = threading.Event()

    def obey() -> None:
        if child.take_request():
            stop.set()
            threading.Timer(seconds, child.end, [0]).start()
            child.take_request()
        child.end(0)

    threading.Thread(target=obey, daemon=True).start()
    return stop


async def follow(following: Following, ask: Callable[[bool], Awaitable[Progress]]) -> None:
    """Returns once the server has stopped. `ask` is told whether the ports have been announced."""
    announced, progress = False, Progress()
    while not progress.stopped:
        awaited, progress = progress.waiting, await ask(announced)
        for line in progress.lines:
            logger.log(line.level, "%s", line.text, extra={"fields": line.fields})
        if progress.problem and not announced:
            raise unusable(progress.problem)
        if progress.listening and not announced:
            announced = True
            for text in following.announcement:
                logger.info("%s", text)
        if following.waits_for_models and progress.waiting and progress.waiting != awaited:
            names = ", ".join(progress.waiting[:20])
            logger.info("The ports open when these have a version available: %s", names)
