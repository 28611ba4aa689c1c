"""What the watcher tells the command that started the server."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Line:
    level: int
    text: str
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    lines: Sequence[Line] = ()  # Of the log, since the last time.
    waiting: Sequence[str] = ()  # Models that have no version yet.
    listening: bool = False  # The head's gateway has opened its ports.
    problem: str = ""  # Or why it cannot.
    stopped: bool = False  # It was told to stop, its calls are done, and every verdict is stored.
