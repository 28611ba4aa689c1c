"""Batching that nobody asked for: only where rows are proven independent, and where it pays."""

import math
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

import msgspec
import numpy as np

from serving.choice import Choice
from serving.core.calls import Batching
from serving.core.tensors import Independence, Run, Tensors
from serving.engine.batching import Batcher, Results, count_rows, fits, may_join
from serving.loaders.base import BUSY_THREADS, Servable

_ANY = 1 << 62
AUTOMATIC = Batching(
    max_rows=_ANY,
    run_rows=_ANY,
    split=False,
    allowed_sizes=(),
    pad=False,
    timeout_seconds=0,
    max_queued_batches=_ANY,
    threads=0,
    pool_name="",
)
_JOINED, _APART = range(2)
_HANDICAPS = 1.03, 1.0
_CHEAP_SECONDS = 0.0002  # For a call. Below this, the cost of a run itself is most of it.
# Below this, joining also saves a good part in decoding and messages, which the timing leaves out.
_QUICK_SECONDS = 0.002
_CLEAR_GAIN = 1.3
# On a GPU, batches are filled up to a power of two, since each new size tunes its kernels again.
_GPU_ROWS, _GPU_BYTES, _GPU_SECONDS = 1024, 64 << 20, 0.1


class Automatic:
    def __init__(self, servable: Servable) -> None:
        self._servable = servable
        self.signatures = {
            name
            for name, each in servable.signatures.items()
            if may_join(each) and each.rows.verdict is Independence.PROVEN and not each.open_ended
        }
        # The signatures that are no longer timed.
        self.sure = set(self.signatures) if servable.device == "GPU" else set()
        self.sizes: dict[str, tuple[int, ...]] = {}  # On a GPU, the only ones that run.
        self._choices = {name: Choice(_HANDICAPS) for name in self.signatures}

    def warm(self, samples: Sequence[Run]) -> None:
        """On a GPU, run each size that a batch may have, up to the first that is large or slow."""
        for name, inputs, outputs in {run[0]: run for run in samples}.values():
            if name not in self.sure or not count_rows(inputs):
                continue
            row_bytes = sum(tensor[:1].nbytes for tensor in inputs.values())
            with suppress(Exception):  # As when the GPU's memory runs out.
                size, seconds = 1, 0.0
                while (
                    size <= _GPU_ROWS
                    and size * row_bytes <= _GPU_BYTES
                    and seconds < _GPU_SECONDS / 2
                ):
                    batch = {key: np.repeat(tensor[:1], size, 0) for key, tensor in inputs.items()}
                    for _ in range(2):
                        started = perf_counter()
                        self._servable.run(name, batch, outputs)
                        seconds = perf_counter() - started
                    self.sizes[name], size = (*self.sizes.get(name, ()), size), 2 * size

    def admits(self, signature: str, rows: int) -> bool:
        """Whether a call may be part of a batch. Each call counts toward the next contest."""
        if signature not in self.signatures or rows > self.sizes.get(signature, (_ANY,))[-1]:
            return False
        return self.may_pay(signature) or self._choices[signature].pick() == _JOINED

    def may_pay(self, signature: str) -> bool:
        choice = self._choices.get(signature)
        return bool(
            choice and (signature in self.sure or choice.rest <= 0 or choice.best == _JOINED)
        )

    def run(
        self, batcher: Batcher, runs: Sequence[Run], sizes: Sequence[int]
    ) -> tuple[Results, list[tuple[int, int]]]:
        """As `Batcher.run`. Until it is clear which is faster, some groups run apart."""
        name, settings = runs[0][0], AUTOMATIC
        if allowed := self.sizes.get(name):
            settings = msgspec.structs.replace(
                settings, run_rows=allowed[-1], allowed_sizes=allowed
            )
        choice = self._choices[name]
        if name in self.sure or len(runs) == 1 or (choice.rest > 0 and choice.pick() == _JOINED):
            return batcher.run(runs, sizes, settings, math.inf)
        way, started = choice.pick(), perf_counter()
        if way == _JOINED:
            results, batches = batcher.run(runs, sizes, settings, math.inf)
        else:
            results, batches = [batcher.try_run(*run) for run in runs], []
        seconds = perf_counter() - started
        if all(results):
            choice.record(way, seconds / sum(t.size for run in runs for t in run[1].values()))
            gain = choice.scores[_APART] / choice.scores[_JOINED] if choice.scores else 0
            each = seconds / len(runs)
            enough = 1 / _CLEAR_GAIN if each < _QUICK_SECONDS else _CLEAR_GAIN
            if gain > enough or (way == _JOINED and each < _CHEAP_SECONDS):
                self.sure.add(name)
        return results, batches

    def run_joined(self, run: Run, rows: int) -> Tensors:
        """For calls that were decoded as one. The outputs may have more rows. Raises if unfit."""
        name, inputs, outputs = run
        size = next((each for each in self.sizes.get(name, (rows,)) if each >= rows), 0)
        signature = self._servable.signatures[name]
        if not (
            size and name in self.sure and count_rows(inputs) == rows and fits(signature, inputs)
        ):
            raise ValueError("These calls cannot run as one.")
        if size > rows:
            filled = np.arange(size).clip(max=rows - 1)
            inputs = {key: tensor[filled] for key, tensor in inputs.items()}
        BUSY_THREADS.append(None)  # The gateway that sent so many calls needs a core too.
        try:
            results = self._servable.keep(self._servable.run(name, inputs, outputs))
        finally:
            BUSY_THREADS.pop()
        if count_rows(results) != size:
            raise ValueError("The outputs have other rows than the inputs.")
        return results
