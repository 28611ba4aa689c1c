"""One line for each event, as text or JSON."""

import json
import logging
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TextIO

logger = logging.getLogger("tenserve")
engine_logger = logging.getLogger("tenserve_engine")  # A replica sends these to the watcher.


def traceback_of(error: BaseException) -> dict[str, Any]:
    """For a log call's `extra`. It leaves out the error's text, which may hold a payload."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return {"fields": {"traceback": frames + type(error).__name__}}


def printable(text: str) -> str:
    """Names and errors come from users, and must not start a line or steer a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(record.getMessage())
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        for line in getattr(record, "fields", {}).get("traceback", "").splitlines():
            text += f"\n    {printable(line)}"
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(record.created))} {level}{text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": at, "level": record.levelname, "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))


class Forward(logging.Handler):
    """Passes on each record's level, text and fields."""

    def __init__(self, to: Callable[[int, str, dict[str, Any]], object]) -> None:
        super().__init__()
        self._to = to

    def emit(self, record: logging.LogRecord) -> None:
        self._to(record.levelno, record.getMessage(), getattr(record, "fields", {}))


def configure(log_format: str, *streams: TextIO) -> None:
    logger.handlers, logger.propagate = list(map(logging.StreamHandler, streams)), False
    for handler in logger.handlers:
        handler.setFormatter(_Json() if log_format == "json" else _Text())
    logger.setLevel(logging.INFO)
