"""What must outlive the server: operators' decisions, verdicts and history. A stored format."""

from collections.abc import Callable, Iterable
from copy import deepcopy

import msgspec

from serving.core.evidence import Evidence

FORMAT = 2
MAX_HISTORY = 1000


class Trial(msgspec.Struct):
    version: int
    fingerprint: str
    stage: int  # WARM, SHADOW, then one for each canary step.
    started_at: float
    evidence: list[Evidence]  # One for each stage so far.


WARM, SHADOW = 0, 1


class Rejection(msgspec.Struct):
    reason: str
    at: float
    fingerprint: str | None = None  # None for an operator's, which outlasts a change of files.
    evidence: list[Evidence] = []


class LabelDecision(msgspec.Struct):
    version: int
    configured: int | None  # It holds while the config still says this.


class SplitDecision(msgspec.Struct):
    shares: dict[str, float]
    configured: dict[str, float]


class Event(msgspec.Struct):
    at: float
    what: str
    why: str = ""


class Record(msgspec.Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    revision: int = 0  # Rises with each write.
    promoted: int | None = None
    promoted_fingerprint: str | None = None  # None until its files have been seen.
    promoted_at: float = 0.0
    previous: int | None = None
    rejected: dict[int, Rejection] = {}
    trial: Trial | None = None
    labels: dict[str, LabelDecision] = {}
    split: SplitDecision | None = None
    history: list[Event] = []

    def note(self, at: float, what: str, why: str = "") -> None:
        self.history = [*self.history[1 - MAX_HISTORY :], Event(at, what, why)]


# Changes a record in place. If another server has written meanwhile, it gets that newer record.
Edit = Callable[[Record], None]


def edited(record: Record, edits: Iterable[Edit]) -> Record:
    draft = deepcopy(record)
    for edit in edits:
        edit(draft)
    return draft
