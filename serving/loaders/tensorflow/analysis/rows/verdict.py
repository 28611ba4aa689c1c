"""The verdict on a signature's rows."""

from collections.abc import Mapping

from serving.core.tensors import PROVEN, Independence, Rows, TensorSpec
from serving.loaders.tensorflow.analysis.program import Body
from serving.loaders.tensorflow.analysis.rows.values import (
    Dim,
    Kind,
    Lost,
    Unproven,
    Value,
    fresh,
    kinds,
    varies,
)
from serving.loaders.tensorflow.analysis.rows.walk import State, Walk, worst

_RANKS = (2, 1, 3, 4)  # Tried for inputs whose rank is not declared.


def follow_rows(body: Body, inputs: Mapping[str, TensorSpec]) -> Rows:
    """`inputs` are in the order of the body's arguments."""
    if not inputs:
        return Rows(Independence.MIXED, "it has no inputs")
    for name, spec in inputs.items():
        if spec.shape == ():
            return Rows(Independence.MIXED, f"the input {name} is a scalar")
    any_rank = any(spec.shape is None for spec in inputs.values())
    verdicts = {rank: _at_rank(body, inputs, rank) for rank in _RANKS[: 4 if any_rank else 1]}
    proven = {rank for rank, rows in verdicts.items() if rows.verdict is Independence.PROVEN}
    if not proven:
        return max(verdicts.values(), key=lambda rows: rows.verdict is Independence.MIXED)
    for name, spec in inputs.items():
        if spec.shape and spec.shape[0] >= 0:
            return Rows(Independence.UNKNOWN, f"the input {name} has a fixed number of rows")
    return Rows(Independence.PROVEN, "", frozenset(proven) if any_rank else None)


def _at_rank(body: Body, inputs: Mapping[str, TensorSpec], rank: int) -> Rows:
    rows, walk = fresh(Kind.ROWS), Walk()
    shapes = [spec.shape or (-1,) * rank for spec in inputs.values()]
    fed = [Value((rows, *[size if size >= 0 else fresh() for size in s[1:]])) for s in shapes]
    try:
        results = walk.body(body, fed)
    except Unproven:
        return Rows(Independence.UNKNOWN, "its loops are nested too deeply")
    for state in results:
        if why := _irregularity(state, rows):
            return Rows(Independence.MIXED, why)
    lost = [each for each in results if isinstance(each, Lost)] + walk.doubts
    if not lost:
        return PROVEN
    cause = worst(lost)
    if cause.mixes:
        return Rows(Independence.MIXED, f"{cause.op} works across rows")
    return Rows(Independence.UNKNOWN, f"no rule follows the rows through {cause.op}")


def _irregularity(output: State, rows: Dim) -> str:
    if isinstance(output, Lost):
        return output.ragged and f"the number of rows from {output.ragged} depends on the data"
    first, *rest = output.shape or (1,)
    if set(kinds(first)) - {Kind.ROWS}:
        return f"the number of rows from {output.op} depends on the data"
    if first != rows:
        return f"an output of {output.op} does not have a row for each input row"
    if varies(*rest):
        return f"the width of an output of {output.op} depends on other rows"
    if not output.is_plain:
        return f"an output of {output.op} counts the rows before it"
    return ""
