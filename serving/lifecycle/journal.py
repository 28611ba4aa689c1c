"""What the lifecycle has to say, and what it asks to have looked at again."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from serving.core.progress import Line
from serving.core.record import Event
from serving.core.specs import Spec

# Each version that is ever loaded would otherwise keep its series.
MAX_LOAD_SERIES = 5000


@dataclass
class Journal:
    loads: Counter[tuple[str, str]] = field(default_factory=Counter)  # By path and outcome.
    load_micros: Counter[str] = field(default_factory=Counter)
    # Whoever acts on one of these empties it. The sets hold names of models.
    lines: list[Line] = field(default_factory=list)
    to_scan: set[str] = field(default_factory=set)
    to_save: set[str] = field(default_factory=set)

    def count_load(self, path: str, seconds: float | None) -> None:
        """`seconds` is None for a load that failed."""
        self.loads[path, "fail" if seconds is None else "success"] += 1
        if seconds is not None:
            self.load_micros[path] += round(seconds * 1e6)
        for counts in (self.loads, self.load_micros):
            if len(counts) > MAX_LOAD_SERIES:
                del counts[next(iter(counts))]

    def forget_loads(self, path: str) -> None:
        del self.loads[path, "success"], self.loads[path, "fail"], self.load_micros[path]

    def say(self, text: str, level: int = logging.INFO) -> None:
        self.lines.append(Line(level, text, {}))

    def say_of_model(self, name: str, text: str, level: int = logging.INFO) -> None:
        self.lines.append(Line(level, f"{name}: {text}", {"model": name}))

    def say_event(self, name: str, event: Event) -> None:
        self.say_of_model(name, f"{event.what}: {event.why}" if event.why else event.what)

    def say_of_version(self, spec: Spec, text: str, level: int = logging.INFO) -> None:
        fields = {"model": spec.model, "version": spec.version}
        self.lines.append(Line(level, f"{spec.model} version {spec.version}: {text}", fields))
