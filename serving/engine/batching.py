"""Joins the tensors of several calls into one run, and splits the outputs again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from serving.errors import ServingError, invalid
from serving.loaders.base import Servable
from serving.protocol.messages import Batching
from serving.protocol.predict import Run
from serving.protocol.signature import Signature, Tensor, Tensors

# A run's place in its group, and the range of its rows.
Piece = tuple[int, int, int]
# An output may have as many rows as a batch by chance, and be cut among the wrong callers. So this
# many of a signature's first rows are also run one by one, and each must give one row.
PROBED_ROWS = 64
_MAX_OUTPUT_SETS = 1024
_NEVER = -1


def may_join(signature: Signature) -> bool:
    """A run that writes state could not be repeated alone if its batch failed."""
    shapes = [spec.shape for spec in signature.inputs.values()]
    return not signature.writes_state and () not in shapes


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


class Batcher:
    def __init__(self, servable: Servable, max_bytes: int) -> None:
        self._servable, self._max_bytes = servable, max_bytes
        # By (signature, outputs): how many rows are still to be probed, or _NEVER to join them.
        self._to_probe: dict[tuple[str, tuple[str, ...]], int] = {}
        self._joinable = {name: may_join(each) for name, each in servable.signatures.items()}

    def group_key(self, run: Run, settings: Batching) -> tuple[int, tuple[Any, ...] | None]:
        """The run's rows, and a key that runs which can be joined share."""
        signature, inputs, outputs = run
        rows, key = count_rows(inputs), (signature, outputs)
        if key not in self._to_probe and len(self._to_probe) < _MAX_OUTPUT_SETS:
            self._to_probe[key] = PROBED_ROWS if self._joinable[signature] else _NEVER
        if not rows or self._to_probe.get(key, _NEVER) == _NEVER:
            return 1, None
        if rows > settings.max_rows:
            raise invalid(
                f"Task size {rows} is larger than maximum input batch size {settings.max_rows}. "
                "Send fewer rows, or raise max_batch_size."
            )
        shapes = [t.ndim if settings.pad and t.size else t.shape[1:] for t in inputs.values()]
        return rows, (key, *shapes)

    def run(
        self, runs: Sequence[Run], sizes: Sequence[int], settings: Batching
    ) -> tuple[list[Tensors | None], list[tuple[int, int]]]:
        """The outputs of each run, or None where it must run alone; and the batches' sizes."""
        signature, _, outputs = runs[0]
        if len(runs) == 1 and sizes[0] <= settings.run_rows and not settings.allowed_sizes:
            return [None], [(sizes[0], sizes[0])]
        inputs = [run[1] for run in runs]
        if settings.pad:
            inputs = self._padded(inputs)
        parts: list[list[Tensors]] = [[] for _ in runs]
        failed: set[int] = set()
        batches = []
        for batch in pack(sizes, settings) if inputs else ():
            rows = sum([end - start for _, start, end in batch])
            size = next((size for size in settings.allowed_sizes if size >= rows), rows)
            joined = self._join(inputs, batch, size - rows)
            results = joined and self._run_joined((signature, joined, outputs), rows)
            if not results:
                failed.update(place for place, _, _ in batch)
                continue
            batches.append((rows, size))
            at = 0
            for place, start, end in batch:
                parts[place].append(_rows(results, at, at := at + end - start))
        return [None if i in failed else _rejoin(part) for i, part in enumerate(parts)], batches

    def _join(self, inputs: list[Tensors], batch: list[Piece], filler_rows: int) -> Tensors | None:
        """None if the filler would take more memory than one request may."""
        joined = {}
        for name in inputs[0]:
            pieces = [inputs[place][name][start:end] for place, start, end in batch]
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

    def _run_joined(self, run: Run, rows: int) -> Tensors | None:
        """The callers have the first `rows` rows."""
        key = run[0], run[2]
        try:
            results = self._servable.run(*run)
        except ServingError:
            return None  # Its text may quote any caller's data.
        size = count_rows(run[1])
        probed = min(rows, self._to_probe[key]) if size > 1 else 0
        if count_rows(results) != size or not all(
            self._gives_one_row(run, row, results) for row in range(probed)
        ):
            self._to_probe[key] = _NEVER
        if self._to_probe[key] == _NEVER:
            return None
        if probed:
            self._to_probe[key] = max(self._to_probe[key] - probed, 0)
        return results

    def _gives_one_row(self, run: Run, row: int, joined: Tensors) -> bool:
        try:
            alone = self._servable.run(run[0], _rows(run[1], row, row + 1), run[2])
        except ServingError:
            return True  # A model of a fixed batch size. Alone, the call would only fail.
        return all(alone[name].shape == (1, *each.shape[1:]) for name, each in joined.items())


def _rows(tensors: Tensors, start: int, end: int) -> Tensors:
    rows = {}
    for name, tensor in tensors.items():  # Quicker than a comprehension, before Python 3.12.
        rows[name] = tensor[start:end]
    return rows


def _rejoin(parts: list[Tensors]) -> Tensors | None:
    if len(parts) == 1:
        return parts[0]
    if not parts or any(len({part[name].shape[1:] for part in parts}) > 1 for name in parts[0]):
        return None
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
