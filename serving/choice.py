"""Finds the fastest of several ways to do a job, by timing each on real calls."""

from collections.abc import Sequence
from statistics import median

_TRIES, _SLOWDOWN = 5, 1.6
_FIRST_REST, _LONGEST_REST = 1000, 16_000  # Picks between two contests.


class Choice:
    """Threads may share one. A race only loses a measurement."""

    def __init__(self, handicaps: Sequence[float]) -> None:
        """A way's time counts for more by its handicap, so that noise does not choose it."""
        self.best = 0
        self.rest = 0  # While this is above 0, there is no contest.
        self.scores: list[float] = []  # Of the last contest.
        self._handicaps, self._next_rest = handicaps, _FIRST_REST
        self._slowness = 0.0  # The recent share of times that were far above its score.
        self._times: list[list[float]] = [[] for _ in handicaps]

    def pick(self) -> int:
        if self.rest > 0:
            self.rest -= 1
            return self.best
        unfinished = (way for way, times in enumerate(self._times) if len(times) < _TRIES)
        return next(unfinished, self.best)

    def record(self, way: int, seconds: float, tries: int = 1) -> None:
        times = self._times
        times[way] += [seconds] * tries
        if min(map(len, times)) >= _TRIES:
            self._times = [[] for _ in times]
            self.scores = [median(t) * h for t, h in zip(times, self._handicaps, strict=True)]
            before, self.best = self.best, self.scores.index(min(self.scores))
            self.rest = self._next_rest if self.best == before else _FIRST_REST
            self._next_rest = min(2 * self.rest, _LONGEST_REST)

    def watch(self, seconds: float) -> None:
        """For a time of the best way, between contests. If it has grown slow, a new one begins."""
        self._slowness += ((seconds > _SLOWDOWN * self.scores[self.best]) - self._slowness) / 16
        if self._slowness > 0.4:
            self.rest, self._slowness, self._next_rest = 0, 0.0, _FIRST_REST

    def rule_out(self, way: int) -> None:
        """For this contest."""
        self.record(way, float("inf"), _TRIES)
