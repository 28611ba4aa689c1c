"""Prometheus series under any name. The library's own types would rename TensorFlow Serving's."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import (
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)

Labels = tuple[str, ...]
MICROSECONDS = 10 * 1.8 ** np.arange(33)


class Numbers:
    def __init__(self, name: str, text: str, *labels: str, gauge: bool = False) -> None:
        self.name, self._text, self._labels = name, text, labels
        self._kind = GaugeMetricFamily if gauge else UnknownMetricFamily
        self.series: dict[Labels, Any] = {}

    def add(self, labels: Labels, amount: float = 1) -> None:
        self.series[labels] = self.series.get(labels, 0) + amount

    def family(self) -> Metric:
        family = self._kind(self.name, self._text, labels=self._labels)
        for labels, value in self.series.items():
            family.add_metric(labels, value)
        return family


class Histogram:
    def __init__(self, name: str, text: str, *labels: str, bounds: Any = MICROSECONDS) -> None:
        self.name, self._text, self._labels, self._bounds = name, text, labels, bounds
        self.series: dict[Labels, Any] = {}  # The counts, then the sum.

    def add(self, labels: Labels, values: Sequence[float] | np.ndarray[Any, Any]) -> None:
        size = len(self._bounds) + 2
        row = np.bincount(np.searchsorted(self._bounds, values), minlength=size).astype(float)
        row[-1] = np.sum(values)
        self.series[labels] = self.series.get(labels, 0) + row

    def family(self) -> Metric:
        family = HistogramMetricFamily(self.name, self._text, labels=self._labels)
        edges = [f"{bound:g}" for bound in self._bounds] + ["+Inf"]
        for labels, row in self.series.items():
            family.add_metric(
                labels, list(zip(edges, accumulate(row[:-1].tolist()), strict=True)), row[-1]
            )
        return family


Family = Numbers | Histogram


def dump(metrics: Iterable[Family]) -> bytes:
    series = {each.name: list(each.series.items()) for each in metrics}
    return msgspec.msgpack.encode(series, enc_hook=lambda value: value.tolist())


def summed(metrics: Iterable[Family], dumps: Iterable[bytes]) -> Iterator[Family]:
    """Copies of `metrics`, with other processes' series added."""
    others = list(map(msgspec.msgpack.decode, dumps))
    for metric in map(copy, metrics):
        metric.series = dict(metric.series)
        for labels, value in (pair for each in others for pair in each[metric.name]):
            metric.series[tuple(labels)] = metric.series.get(tuple(labels), 0) + np.array(value)
        yield metric


def render(metrics: Iterable[Family]) -> bytes:
    class Collector:
        def collect(self) -> Iterator[Metric]:
            return (metric.family() for metric in metrics)

    return generate_latest(Collector())
