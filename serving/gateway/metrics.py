"""One gateway's series. A call only appends its times; they are counted in bulk, later."""

import math
from collections import Counter
from collections.abc import Mapping
from operator import add
from typing import Any

import numpy as np

from serving.core.calls import Reply
from serving.core.evidence import BUCKET_RATIO, Tally
from serving.core.routes import Table
from serving.gateway.dispatcher import Dispatcher
from serving.metrics import Family, Histogram, Numbers
from serving.protocol.codec import Codec
from serving.protocol.tfs.codecs import GrpcMultiInference

_TF = ":tensorflow:serving:"
_SIZES = 2.0 ** np.arange(14)
_WAITING_CALLS = 128
_Key = tuple[str, Any, type[Codec], str]  # With a model, its version and a signature.


class Metrics:
    def __init__(self) -> None:
        self._times: dict[_Key, list[float]] = {}
        self._waiting: dict[_Key, list[float]] = {}  # Collected, but in no series yet.
        self._table = Table()
        self.traffic: dict[tuple[str, int], Tally] = {}
        self.splits: dict[tuple[str, int], list[float]] = {}
        self._count = Numbers(f"{_TF}request_count", "Requests.", "model_name", "status")
        self._latency = Histogram(
            f"{_TF}request_latency",
            "Microseconds for a request that succeeded.",
            "model_name",
            "API",
            "entrypoint",
        )
        self._runtime = Histogram(
            f"{_TF}runtime_latency", "Microseconds in the model.", "model_name", "API", "runtime"
        )
        self._examples = Histogram(
            f"{_TF}request_example_counts",
            "Examples in a MultiInference.",
            "model",
            bounds=2.0 ** np.arange(15),
        )
        self._example_total = Numbers(
            f"{_TF}request_example_count_total", "Examples in all MultiInferences.", "model"
        )
        batching = f"{_TF}batching_session:"
        self._waits = Histogram(
            f"{batching}queuing_latency",
            "Microseconds in the queue.",
            "thread_pool_name",
            bounds=100 * 1.2 ** np.arange(52),
        )
        self._input_rows = Histogram(
            f"{batching}input_batch_size", "Callers' rows in a batch.", bounds=_SIZES
        )
        self._run_rows = Histogram(
            f"{batching}processed_batch_size", "Rows run in a batch.", bounds=_SIZES
        )
        self._padding = Histogram(
            f"{batching}padding_size",
            "Rows added to a batch.",
            "execution_batch_size",
            bounds=_SIZES,
        )
        self._runs = Numbers(f"{batching}wrapped_run_count", "Batches run.")
        self._batch_rows = Histogram(
            "tenserve_batch_rows", "Callers' rows in a batch.", "model_name", bounds=_SIZES
        )
        self._by_version = Numbers(
            "tenserve_requests_total",
            "Calls that a version answered.",
            "model_name",
            "version",
            "signature",
            "status",
        )
        self._seconds = Histogram(
            "tenserve_request_seconds",
            "Time for a call that succeeded.",
            "model_name",
            "version",
            "signature",
            bounds=1e-4 * 2.0 ** np.arange(20),
        )
        self._by_model: list[Family] = [
            self._count,
            self._latency,
            self._runtime,
            self._examples,
            self._example_total,
            self._batch_rows,
        ]
        self._all = [each for each in vars(self).values() if isinstance(each, Numbers | Histogram)]

    def succeeded(self, model: str, codec: type[Codec], reply: Reply, seconds: float) -> None:
        key = model, reply.version, codec, reply.signature
        figures = seconds, reply.run_seconds, reply.queue_seconds, reply.batch_rows or reply.rows
        try:
            self._times[key] += figures
        except KeyError:
            self._times[key] = list(figures)
        if codec is GrpcMultiInference and reply.extra:
            self._examples.add((model,), [reply.extra.examples])
            self._example_total.add((model,), reply.extra.examples)

    def failed(self, model: str, codec: type[Codec] | None, reply: Reply) -> None:
        if codec is not GrpcMultiInference:  # As in TensorFlow Serving.
            self._count.add((model, reply.code.name))
        if (version := reply.version) is not None:
            self._by_version.add((model, str(version), reply.signature, reply.code.name))
            self.traffic.setdefault((model, version), Tally()).add(Tally(1, 1))

    def described(self, model: str, seconds: float) -> None:
        """A REST GET that succeeded."""
        self._count.add((model, "OK"))
        self._latency.add((model, "", "REST"), [seconds * 1e6])

    def batched(
        self, model: str, pool: str, waits: list[float], batches: list[tuple[int, int]]
    ) -> None:
        if waits:
            self._waits.add((pool,), np.array(waits) * 1e6)
        if batches:
            given, run = np.array(batches).T
            self._input_rows.add((), given)
            self._batch_rows.add((model,), given)
            self._run_rows.add((), run)
            self._runs.add((), len(run))
            for size in np.unique(run):
                self._padding.add((str(size),), (run - given)[run == size])

    def collect(self, table: Table) -> None:
        """Sum up the new calls for the watcher. Their series wait for more of them, or a scrape."""
        times, self._times = self._times, {}
        for key, figures in times.items():
            columns, version = np.array(figures).reshape(-1, 4).T, key[:2]
            sums, before = [len(columns[0]), *columns.sum(1).tolist()], self.splits.get(version)
            self.splits[version] = list(map(add, sums, before)) if before else sums
            buckets = np.ceil(np.log(columns[0] * 1e6) / math.log(BUCKET_RATIO)).astype(int)
            spread = dict(Counter(buckets.tolist()))
            self.traffic.setdefault(version, Tally()).add(Tally(len(buckets), times=spread))
            self._waiting.setdefault(key, []).extend(figures)
            if len(self._waiting[key]) > 4 * _WAITING_CALLS:
                self._add_to_series(key)
        if table is not self._table:
            self._follow(self._table, table)
            self._table = table

    def _add_to_series(self, key: _Key) -> None:
        model, version, codec, signature = key
        whole, run = np.array(self._waiting.pop(key)).reshape(-1, 4).T[:2] * 1e6
        if codec is not GrpcMultiInference:
            api = codec.operation.lower() if codec.protocol == "REST" else codec.operation
            self._count.add((model, "OK"), len(whole))
            self._latency.add((model, api, codec.protocol), whole)
        self._runtime.add((model, codec.operation, "TF1"), run)
        self._by_version.add((model, str(version), signature, "OK"), len(whole))
        self._seconds.add((model, str(version), signature), whole / 1e6)

    def _follow(self, old: Table, new: Table) -> None:
        """Drop the series of forgotten versions, and of models that have been evicted."""
        changed = {n for n, model in new.models.items() if model is not old.models.get(n)}
        gone = old.models.keys() - new.models.keys()
        unloaded = {name for name in gone if name in old.on_demand}
        known = {(n, str(each.version)) for n in changed for each in new.models[n].statuses}
        for key in [each for each in self._waiting if each[0] in changed or each[0] in gone]:
            if key[0] in unloaded:
                del self._waiting[key]
            elif (key[0], str(key[1])) not in known:
                self._add_to_series(key)  # Its calls still count for the model.
        for metric in (self._by_version, self._seconds):
            for labels in [each for each in metric.series if each[0] in changed or each[0] in gone]:
                if labels[:2] not in known:
                    del metric.series[labels]
        for metric in self._by_model if unloaded else ():
            for labels in [each for each in metric.series if each[0] in unloaded]:
                del metric.series[labels]
        for name in changed:
            self._count.add((name, "OK"), 0)

    def families(
        self, table: Table, dispatchers: Mapping[str, Dispatcher], dropped_logs: int
    ) -> list[Family]:
        for key in list(self._waiting):
            self._add_to_series(key)
        queued = Numbers(
            "tenserve_queued_requests",
            "Calls waiting at this gateway.",
            "model_name",
            "version",
            gauge=True,
        )
        for name, model in table.models.items():
            for version, route in model.versions.items():
                queued.add((name, str(version)), len(dispatchers[route.instance].queue))
        dropped = Numbers(
            "tenserve_dropped_request_logs_total", "Sampled calls that were not logged."
        )
        dropped.add((), dropped_logs)
        return [*self._all, queued, dropped]
