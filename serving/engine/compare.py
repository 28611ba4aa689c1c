"""Compares a candidate's outputs with those that the serving version gave for the same call."""

import numpy as np

from serving.core.evidence import Difference
from serving.core.tensors import STRING, Run, Tensor, Tensors, is_float
from serving.protocol import protos, tensor_proto

_ROUNDING = 1e-4  # Scores that are closer than this share of their size have no order.


def non_finite(results: list[Tensors]) -> bool:
    tensors = (tensor for outputs in results for tensor in outputs.values())
    return any(is_float(t.dtype) and not np.isfinite(t).all() for t in tensors)


def _named(runs: list[Run], results: list[Tensors]) -> Tensors:
    pairs = zip(runs, results, strict=True)
    return {f"{run[0]}/{name}": each for run, outputs in pairs for name, each in outputs.items()}


def pack(runs: list[Run], results: list[Tensors]) -> dict[str, bytes]:
    return {name: tensor_proto.encode(each, True) for name, each in _named(runs, results).items()}


class Comparer:
    def __init__(self) -> None:
        # For each one-column output, the last call's final scores: ours, and theirs.
        self._last: dict[str, tuple[float, float]] = {}

    def differences(
        self, runs: list[Run], results: list[Tensors], reference: dict[str, bytes], threshold: float
    ) -> dict[str, Difference]:
        found = {}
        for name, ours in _named(runs, results).items():
            if name in reference:
                theirs = tensor_proto.decode(
                    protos.TensorProto.FromString(reference[name]), 1 << 40
                )
                found[name] = self._difference(name, ours, theirs, threshold)
        return found

    def _difference(self, name: str, ours: Tensor, theirs: Tensor, threshold: float) -> Difference:
        if ours.dtype != theirs.dtype or (ours.shape != theirs.shape and ours.size + theirs.size):
            return Difference(mismatched=1)
        if not ours.size:
            return Difference()
        gaps = _gaps(ours, theirs)
        found = Difference(0, float(gaps.max(initial=0)), float(gaps.sum()), gaps.size)
        width = ours.shape[-1] if ours.ndim > 1 else 1
        ours, theirs = ours.reshape(-1, width), theirs.reshape(-1, width)
        if ours.dtype.kind == "c":
            return found
        if not is_float(ours.dtype):
            agree = _same_items(ours, theirs)
        elif width > 1:
            agree = ours.argmax(1) == theirs.argmax(1)
        else:
            ours, theirs = ours.ravel().astype(np.float64), theirs.ravel().astype(np.float64)
            agree = (ours > threshold) == (theirs > threshold)
            found.high_rows = int((theirs > threshold).sum())
            found.pairs, found.agreeing_pairs = self._order(name, ours, theirs)
        found.rows, found.agreeing_rows = agree.size, int(agree.sum())
        return found

    def _order(self, name: str, ours: Tensor, theirs: Tensor) -> tuple[int, int]:
        """Of each score and the one before: how many differ for them, and alike for us."""
        our_last, their_last = self._last.get(name, (ours[0], theirs[0]))
        self._last[name] = ours[-1], theirs[-1]
        with np.errstate(invalid="ignore"):
            our_steps, their_steps = (
                np.diff(ours, prepend=our_last),
                np.diff(theirs, prepend=their_last),
            )
            ordered = np.abs(their_steps) > _ROUNDING * np.abs(theirs)
            alike = ordered & (np.sign(our_steps) == np.sign(their_steps))
        return int(ordered.sum()), int(alike.sum())


def _gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    if ours.dtype == STRING or ours.dtype.kind == "b":
        return np.ravel(ours != theirs).astype(np.float64)
    wide = np.complex128 if ours.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore"):
        gaps: Tensor = np.abs(ours.astype(wide).ravel() - theirs.astype(wide).ravel())
    return gaps[np.isfinite(gaps)]


def _same_items(ours: Tensor, theirs: Tensor) -> Tensor:
    """Ids or strings. A list agrees if it starts alike, and has at least half of their items."""
    agree: Tensor = ours[:, 0] == theirs[:, 0]
    if ours.dtype.kind == "b":  # Flags have places, and no order.
        return np.asarray((ours == theirs).all(1))
    for row in np.flatnonzero(agree & (ours != theirs).any(1)):
        wanted = set(theirs[row].tolist())
        agree[row] = 2 * len(wanted.intersection(ours[row].tolist())) >= len(wanted)
    return agree
