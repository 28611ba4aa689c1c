"""Joins the tensors of several calls into one run, and splits the outputs again."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from serving.core.calls import Batching
from serving.core.tensors import (
    Independence,
    Run,
    Signature,
    Tensor,
    Tensors,
    slice_rows,
    within_rounding,
)
from serving.errors import ServingError, invalid
from serving.loaders.base import Servable

# A run's place in its group, and the range of its rows.
Piece = tuple[int, int, int]
# Where the rows are not proven independent, a batch is compared with its callers' own runs: each
# of the first few whose callers differ, and then a sample.
FIRST_CHECKS, CHECK_RATE = 8, 1 / 32
Results = list[Tensors | None]


def may_join(signature: Signature) -> bool:
    """A run that writes state could not be repeated alone if its batch failed."""
    shapes = [spec.shape for spec in signature.inputs.values()]
    mixes = signature.rows.verdict is Independence.MIXED
    return not (signature.writes_state or signature.streams or mixes or () in shapes)


def fits(signature: Signature, inputs: Tensors) -> bool:
    """Whether inputs have the shapes that were analysed. A request need not."""
    ranks = set()
    for name, tensor in inputs.items():
        declared = signature.inputs[name].shape
        if not tensor.size:
            return False
        if declared is None:
            ranks.add(tensor.ndim)
        elif tensor.shape[1:] != declared[1:] and (
            tensor.ndim != len(declared)
            or any(a != b >= 0 for a, b in zip(tensor.shape[1:], declared[1:], strict=True))
        ):
            return False
    proven = signature.rows.ranks
    return proven is None or (len(ranks) == 1 and ranks <= proven)


def count_rows(inputs: Tensors) -> int:
    """The size of the batch axis; 0 if the inputs have none in common."""
    rows = None
    for tensor in inputs.values():
        if not tensor.ndim or (rows is not None and rows != len(tensor)):
            return 0
        rows = len(tensor)
    return rows or 0


def pack(sizes: Sequence[int], settings: Batching) -> Iterator[list[Piece]]:
    """Cut runs of `sizes` rows into batches, in order."""
    batch: list[Piece] = []
    room = settings.run_rows
    for place, size in enumerate(sizes):
        start = 0
        while start < size:
            if not room or (size > room and batch and not settings.split):
                yield batch
                batch, room = [], settings.run_rows
            end = min(size, start + room)
            batch.append((place, start, end))
            room, start = room - (end - start), end
    if batch:
        yield batch


def _pad(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    padded = np.empty((len(tensor), *shape), tensor.dtype)
    padded.fill(tensor.flat[0])  # Its own first element, never another caller's.
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


class _RowsMixed(Exception):
    pass


class Batcher:
    def __init__(self, servable: Servable, max_bytes: int) -> None:
        self._servable, self._max_bytes = servable, max_bytes
        signatures = servable.signatures
        self._joinable = {name for name, each in signatures.items() if may_join(each)}
        self._checks_left = {
            name: FIRST_CHECKS
            for name, each in signatures.items()
            if each.rows.verdict is not Independence.PROVEN
        }
        self.mixing: set[str] = set()  # The signatures that failed a check.

    def group_key(self, run: Run, settings: Batching) -> tuple[int, tuple[Any, ...] | None]:
        """The run's rows, and a key that runs which can be joined share."""
        signature, inputs, outputs = run
        rows = count_rows(inputs)
        if not rows or signature not in self._joinable or signature in settings.excluded:
            return 1, None
        if rows > settings.max_rows:
            raise invalid(
                f"Task size {rows} is larger than maximum input batch size {settings.max_rows}. "
                "Send fewer rows, or raise max_batch_size."
            )
        if not fits(self._servable.signatures[signature], inputs):
            return 1, None
        shapes = [t.ndim if settings.pad else t.shape[1:] for t in inputs.values()]
        return rows, (signature, outputs, *shapes)

    def run(
        self, runs: Sequence[Run], sizes: Sequence[int], settings: Batching, seconds: float
    ) -> tuple[Results, list[tuple[int, int]]]:
        """The outputs of each run, or None where it must run alone; and the batches' sizes.

        `seconds` limits each run of a signature that is open-ended.
        """
        signature, _, outputs = runs[0]
        if len(runs) == 1 and sizes[0] <= settings.run_rows and not settings.allowed_sizes:
            return [None], [(sizes[0], sizes[0])]
        inputs = [run[1] for run in runs]
        if settings.pad and not (inputs := self._padded(inputs)):
            return [None] * len(runs), []
        run = partial(self.try_run, signature, outputs=outputs, seconds=seconds)
        left = self._checks_left.get(signature)
        try:
            results, batches = self._run_joined(run, inputs, sizes, settings)
            if left is not None and (left > 0 or random.random() < CHECK_RATE):
                self._check(run, inputs, results, settings)
                if all(results) and any(_differ(inputs[0], each) for each in inputs):
                    self._checks_left[signature] -= 1
        except _RowsMixed:
            self._joinable.discard(signature)
            self.mixing.add(signature)
        return (results, batches) if signature in self._joinable else ([None] * len(runs), [])

    def try_run(
        self, signature: str, inputs: Tensors, outputs: tuple[str, ...], seconds: float = math.inf
    ) -> Tensors | None:
        servable = self._servable
        try:
            if servable.signatures[signature].open_ended:
                return servable.run_within(seconds, [(signature, inputs, outputs)])[0]
            return servable.keep(servable.run(signature, inputs, outputs))
        except ServingError:
            return None  # Its text may quote any caller's data.

    def _run_joined(
        self,
        run: Callable[[Tensors], Tensors | None],
        inputs: list[Tensors],
        sizes: Sequence[int],
        settings: Batching,
    ) -> tuple[Results, list[tuple[int, int]]]:
        parts: list[list[Tensors]] = [[] for _ in inputs]
        failed: set[int] = set()
        batches = []
        for batch in pack(sizes, settings):
            rows = sum([end - start for _, start, end in batch])
            size = next((size for size in settings.allowed_sizes if size >= rows), rows)
            joined = self._join(inputs, batch, size - rows)
            results = joined and run(joined)
            if not results:
                failed.update(place for place, _, _ in batch)
                continue
            if count_rows(results) != size:
                raise _RowsMixed
            batches.append((rows, size))
            at = 0
            for place, start, end in batch:
                parts[place].append(slice_rows(results, at, at := at + end - start))
        return [None if i in failed else _rejoin(part) for i, part in enumerate(parts)], batches

    def _check(
        self,
        run: Callable[[Tensors], Tensors | None],
        inputs: list[Tensors],
        results: Results,
        settings: Batching,
    ) -> None:
        for own, joined in zip(inputs, results, strict=True):
            if joined:
                # A model of a fixed batch size is filled up with the caller's own rows.
                alone = run(own) or self._run_joined(run, [own], [count_rows(own)], settings)[0][0]
                if not (alone and within_rounding(alone, joined)):
                    raise _RowsMixed

    def _join(self, inputs: list[Tensors], batch: list[Piece], filler_rows: int) -> Tensors | None:
        """None if the filler would take more memory than one request may."""
        joined, first = {}, next(iter(inputs[0]))
        whole = [inputs[place] for place, _, _ in batch]
        if sum([len(each[first]) for each in whole]) != sum(
            [end - start for _, start, end in batch]
        ):
            whole = []  # A call is split between two batches.
        for name in inputs[0]:
            pieces = [each[name] for each in whole] or [
                inputs[place][name][start:end] for place, start, end in batch
            ]
            filler = pieces[0][:1]
            if filler.nbytes * filler_rows > self._max_bytes:
                return None
            joined[name] = np.concatenate(pieces + [filler] * filler_rows)
        return joined

    def _padded(self, inputs: list[Tensors]) -> list[Tensors]:
        """Empty if padding would take more memory than one request may."""
        padded = [dict(each) for each in inputs]
        for name in inputs[0]:
            shapes = [each[name].shape[1:] for each in inputs]
            if len(set(shapes)) > 1:
                shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
                rows = sum(len(each[name]) for each in inputs)
                if rows * np.prod(shape, dtype=float) * inputs[0][name].itemsize > self._max_bytes:
                    return []
                for each in padded:
                    each[name] = _pad(each[name], shape)
        return padded


def _differ(a: Tensors, b: Tensors) -> bool:
    return not all(np.array_equal(tensor, b[name]) for name, tensor in a.items())


def _rejoin(parts: list[Tensors]) -> Tensors | None:
    if len(parts) == 1:
        return parts[0]
    if not parts or any(len({part[name].shape[1:] for part in parts}) > 1 for name in parts[0]):
        return None
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
