"""What one model's `step` asks the controller to do."""

import logging
from dataclasses import dataclass

from serving.core.record import Edit
from serving.core.specs import Spec


@dataclass(frozen=True)
class Placement:
    instance: str
    spec: Spec
    shared: bool
    replicas: int
    urgent: bool = False  # It loads at normal priority, even beside calls.
    one_per_gpu: bool = False
    on_demand: bool = False


@dataclass(frozen=True)
class Place:
    """Run these, and none of the model's other instances."""

    placements: list[Placement]


@dataclass(frozen=True)
class Recycle:
    """Replace a shared host: each of its versions loads elsewhere, and takes over as in a swap."""

    host: str
    why: str


@dataclass(frozen=True)
class Scan:
    """Look at the base path now."""


@dataclass(frozen=True)
class EditRecord:
    edit: Edit


@dataclass(frozen=True)
class CountLoad:
    spec: Spec
    seconds: float | None  # None for one that failed.


@dataclass(frozen=True)
class Log:
    spec: Spec
    text: str
    level: int = logging.INFO


Effect = Place | Recycle | Scan | EditRecord | CountLoad | Log
