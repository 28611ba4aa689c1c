"""Counts of calls, faults and run times. State files hold them, so they are a stored format too."""

import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import astuple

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


class Difference(msgspec.Struct):
    """One output beside the serving version's."""

    mismatched: int = 0  # Calls in which the shape or dtype differed.
    largest: float = 0.0
    total: float = 0.0
    values: int = 0
    rows: int = 0
    agreeing_rows: int = 0
    # For a one-column score: the rows in which the serving version's was above the threshold, the
    # pairs of its scores that differed, and those of them that the other version ordered alike.
    high_rows: int = 0
    pairs: int = 0
    agreeing_pairs: int = 0

    def plus(self, other: "Difference") -> "Difference":
        pairs = zip(astuple(self), astuple(other), strict=True)
        both = Difference(*[ours + theirs for ours, theirs in pairs])
        both.largest, both.total = max(self.largest, other.largest), min(both.total, 1e300)
        return both

    def agreement(self) -> tuple[int, int, str]:
        """How many agree, of how many, and of what.

        A threshold that all scores fall on one side of tells nothing, so their order counts then.
        """
        if self.pairs and self.agreeing_rows == self.rows and self.high_rows in (0, self.rows):
            return self.agreeing_pairs, self.pairs, "pairs of scores"
        return self.agreeing_rows, self.rows, "rows"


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
    """A fault counts against a version only where the other one answered the same call well.

    A call that writes state has no such second opinion, so each of its failures counts.
    """

    candidate: Tally = msgspec.field(default_factory=Tally)
    serving: Tally = msgspec.field(default_factory=Tally)
    skipped: int = 0  # Calls that write state, which cannot be mirrored.
    outputs: dict[str, Difference] = {}

    def add_differences(self, differences: dict[str, Difference]) -> None:
        for name, new in differences.items():
            self.outputs[name] = self.outputs.get(name, Difference()).plus(new)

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
