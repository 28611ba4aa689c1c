"""Counts of calls, faults and run times. State files hold them, so they are a stored format too."""

import math
from collections.abc import Iterable

import msgspec

from serving.protocol.messages import Difference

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

    @classmethod
    def total(cls, parts: Iterable["Evidence"]) -> "Evidence":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Evidence") -> None:
        self.candidate.add(other.candidate)
        self.serving.add(other.serving)
        self.skipped += other.skipped
        self.add_differences(other.outputs)
