"""What the watcher keeps for people to look at: the log, recent traffic and its own metrics."""

import asyncio
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from serving.core.evidence import Tally, quantile
from serving.core.progress import Line
from serving.core.record import Record
from serving.core.reports import News
from serving.lifecycle.controller import Controller
from serving.lifecycle.state import Model
from serving.logs import Forward, logger
from serving.metrics import Histogram, Numbers, render

POINT_SECONDS, POINTS = 2, 90
_MAX_LINES = 100_000
_EVENTS = {
    "rejected": re.compile(r"version -?\d+ was rejected"),
    "promoted": re.compile(r"version -?\d+ was promoted|promoted version"),
    "rolled_back": re.compile(r"rolled back to"),
}


class Log:
    """Goes to the watcher's own log, and waits here for the command that started the server."""

    def __init__(self) -> None:
        self._unread: deque[Line] = deque(maxlen=1000)
        self._news, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self.handler = Forward(self._keep)
        logger.addHandler(self.handler)

    def _keep(self, level: int, text: str, fields: dict[str, Any]) -> None:
        self._unread.append(Line(level, text, fields))
        if not self._news.is_set():
            self._loop.call_soon_threadsafe(self._news.set)

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            logger.log(line.level, "%s", line.text, extra={"fields": line.fields})

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)

    def take(self) -> list[Line]:
        self._news.clear()
        lines, self._unread = list(self._unread), deque(maxlen=_MAX_LINES)
        return lines


class Traffic:
    """The last few minutes of calls, by model and version."""

    def __init__(self) -> None:
        self._points: dict[int, dict[str, dict[int, Tally]]] = {}
        self._splits: dict[int, dict[str, list[tuple[int, list[float]]]]] = {}
        self._swaps: dict[str, deque[tuple[float, int | None]]] = {}

    def add(self, news: News, now: float) -> None:
        slot = int(now // POINT_SECONDS)
        for (model, version), tally in news.traffic.items():
            versions = self._points.setdefault(slot, {}).setdefault(model, {})
            versions.setdefault(version, Tally()).add(tally)
        for (model, version), sums in news.splits.items():
            self._splits.setdefault(slot, {}).setdefault(model, []).append((version, sums))
        self._splits = {at: each for at, each in self._splits.items() if at > slot - POINTS}
        self._points = {at: point for at, point in self._points.items() if at > slot - POINTS}

    def note_defaults(self, controller: Controller, now: float) -> None:
        self._swaps = {
            name: self._swaps.get(name) or deque(maxlen=10) for name in controller.entries
        }
        for name, swaps in self._swaps.items():
            default = controller.entries[name].status.default
            if not swaps or swaps[-1][1] != default:
                swaps.append((now, default))

    def view(self, model: str, now: float) -> dict[str, Any]:
        points = [
            {
                "at": slot * POINT_SECONDS,
                "version": version,
                "rate": tally.calls / POINT_SECONDS,
                "error_rate": tally.errors / POINT_SECONDS,
                "p99_ms": round(quantile(tally.times, 0.99) * 1e3, 3),
            }
            for slot, point in self._points.items()
            if slot < now // POINT_SECONDS  # The present one is still filling.
            for version, tally in point.get(model, {}).items()
        ]
        swaps = [{"at": at, "version": v} for at, v in self._swaps.get(model, ()) if v is not None]
        return {"traffic": points, "swaps": swaps, "time_split": self._split(model)}

    def _split(self, model: str) -> list[dict[str, float]]:
        """The means of each version's calls."""
        sums: dict[int, Any] = {}
        for version, more in (
            each for point in self._splits.values() for each in point.get(model, ())
        ):
            sums[version] = sums.get(version, 0) + np.array(more)
        means = {version: (each[1:] / each[0]).tolist() for version, each in sums.items()}
        return [
            {
                "version": v,
                "queue_ms": queue * 1e3,
                "run_ms": run * 1e3,
                "other_ms": max(total - queue - run, 0) * 1e3,
                "batch_rows": rows,
            }
            for v, (total, run, queue, rows) in sorted(means.items(), reverse=True)
        ]


def metrics(
    controller: Controller, listed_at: Mapping[str, float], rejected_reloads: int, now: float
) -> bytes:
    attempts = Numbers(
        ":tensorflow:cc:saved_model:load_attempt_count", "Loads tried.", "model_path", "status"
    )
    latency = Numbers(
        ":tensorflow:cc:saved_model:load_latency", "Microseconds spent loading.", "model_path"
    )
    attempts.series = dict(controller.journal.loads.items())
    latency.series = {(path,): micros for path, micros in controller.journal.load_micros.items()}
    texts = {
        "load_seconds": "Time that the version took to load.",
        "warmup_seconds": "Time that the version took to warm.",
        "memory_bytes": "Resident memory of its replicas. Versions that share one split it.",
        "replicas": "Replicas that hold the version.",
    }
    gauges = [
        Numbers(f"tenserve_version_{k}", text, "model_name", "version", gauge=True)
        for k, text in texts.items()
    ]
    stale = Numbers(
        "tenserve_storage_staleness_seconds",
        "Time since the base path was listed.",
        "model_name",
        gauge=True,
    )
    available = Numbers(
        "tenserve_available_versions", "Versions that are serving.", "model_name", gauge=True
    )
    failed = Numbers(
        "tenserve_failed_versions", "Wanted versions that cannot load.", "model_name", gauge=True
    )
    for name, at in listed_at.items():
        model = controller.model(name)
        stale.add((name,), now - at)
        available.add((name,), len(model.serving))
        failed.add((name,), sum(bool(model.problem(version)) for version in model.status.aspired))
        for version, instance in model.serving.items():
            info, running = instance.info, model.running(instance)
            assert info
            memory = running.memory / (1 + running.neighbours)
            values = info.load_seconds, info.warmup_seconds, memory, len(running.holders)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add((name, str(version)), value)
    rejected = Numbers("tenserve_rejected_reloads_total", "Config changes that were refused.")
    rejected.add((), rejected_reloads)
    warmups = _warmups(controller)
    events = _events(map(controller.model, listed_at))
    return render(
        [attempts, latency, warmups, *gauges, stale, available, failed, rejected, *events]
    )


def _events(models: Iterable[Model]) -> list[Numbers]:
    """What may page an operator. The times come from the record, so a restart keeps them."""
    texts = {
        "rollout_stage": "The candidate's: 0 is warm, 1 shadow, and any later a canary step.",
        "rollout_stage_start_seconds": "When the candidate entered its stage.",
        "stuck_runs": "Runs that go on long after their callers have left.",
        "gpu_fallback": "1 if the version runs on the CPU although its node has a GPU.",
    }
    stage, since, stuck, fallback = (
        Numbers(f"tenserve_{k}", text, "model_name", "version", gauge=True)
        for k, text in texts.items()
    )
    count = Numbers(
        "tenserve_rollout_events_total", "Those in the model's history.", "model_name", "event"
    )
    last = Numbers(
        "tenserve_rollout_event_time_seconds",
        "When the last one happened.",
        "model_name",
        "event",
        gauge=True,
    )
    for model in models:
        name, record = model.config.name, model.record or Record()
        for version, instance in model.serving.items():
            running = model.running(instance)
            stuck.add((name, str(version)), running.stuck.runs)
            fallback.add((name, str(version)), int(instance.on_cpu and running.spread_gpus))
        if record.trial and model.config.rollout:
            stage.add((name, str(record.trial.version)), record.trial.stage)
            since.add((name, str(record.trial.version)), record.trial.started_at)
        for kind, pattern in _EVENTS.items() if record.history or model.config.rollout else ():
            times = [each.at for each in record.history if pattern.match(each.what)]
            count.add((name, kind), len(times))
            last.add((name, kind), max(times, default=0))
    return [stage, since, stuck, fallback, count, last]


def _warmups(controller: Controller) -> Histogram:
    """The last one of each version that serves, or that failed in it."""
    name = ":tensorflow:serving:model_warmup_latency"
    warmups = Histogram(name, "Microseconds spent warming.", "model_path", "status")
    for status in (entry.status for entry in controller.entries.values()):
        for instance in map(status.instances.__getitem__, status.serving.values()):
            assert instance.info
            warmups.add((instance.spec.shown_path, "OK"), [instance.info.warmup_seconds * 1e6])
        for failure in status.failures.values():
            if (seconds := failure.error.warmup_seconds) is not None:
                warmups.add((failure.spec.shown_path, failure.error.code.name), [seconds * 1e6])
    return warmups
