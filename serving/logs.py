"""One line for each event, as text or JSON."""

import json
import logging
import time
from datetime import UTC, datetime
from typing import TextIO

logger = logging.getLogger("tenserve")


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
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(record.created))} {level}{text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": at, "level": record.levelname, "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))


def configure(log_format: str, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
