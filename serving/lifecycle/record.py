"""What must outlive the server: operators' decisions, verdicts and history. A stored format."""

import math

import msgspec

from serving.protocol.messages import Difference

FORMAT = 1
MAX_HISTORY = 1000
BUCKET_RATIO = 1.1


def bucket(seconds: float) -> int:
    return math.ceil(math.log(max(seconds, 1e-6) * 1e6, BUCKET_RATIO))


def quantile(buckets: dict[int, int], share: float) -> float:
    """In seconds, rounded up to a bucket's edge."""
    left = share * sum(buckets.values())
    for index in sorted(buckets):
        if (left := left - buckets[index]) <= 0:
            return BUCKET_RATIO**index / 1e6
    return 0.0


class Tally(msgspec.Struct):
    calls: int = 0
    errors: int = 0
    non_finite: int = 0
    times: dict[int, int] = {}

    def time(self, seconds: float) -> None:
        index = bucket(seconds)
        self.times[index] = self.times.get(index, 0) + 1

    def add(self, other: "Tally") -> None:
        self.calls += other.calls
        self.errors += other.errors
        self.non_finite += other.non_finite
        for index, count in other.times.items():
            self.times[index] = self.times.get(index, 0) + count


class Evidence(msgspec.Struct):
    """A fault counts against a version only where the other one answered the same call well."""

    candidate: Tally = msgspec.field(default_factory=Tally)
    serving: Tally = msgspec.field(default_factory=Tally)
    skipped: int = 0  # Calls that write state, which cannot be mirrored.
    outputs: dict[str, Difference] = {}

    def add_differences(self, differences: dict[str, Difference]) -> None:
        for name, new in differences.items():
            old = self.outputs.get(name, Difference())
            self.outputs[name] = Difference(
                mismatched=old.mismatched + new.mismatched,
                largest=max(old.largest, new.largest),
                total=min(old.total + new.total, 1e300),
                values=old.values + new.values,
                rows=old.rows + new.rows,
                agreeing_rows=old.agreeing_rows + new.agreeing_rows,
            )

    def add(self, other: "Evidence") -> None:
        self.candidate.add(other.candidate)
        self.serving.add(other.serving)
        self.skipped += other.skipped
        self.add_differences(other.outputs)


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
    format: int
    promoted: int | None = None
    promoted_at: float = 0.0
    previous: int | None = None
    rejected: dict[int, Rejection] = {}
    trial: Trial | None = None
    labels: dict[str, LabelDecision] = {}
    split: SplitDecision | None = None
    history: list[Event] = []

    def note(self, at: float, what: str, why: str = "") -> None:
        self.history = [*self.history[1 - MAX_HISTORY :], Event(at, what, why)]
