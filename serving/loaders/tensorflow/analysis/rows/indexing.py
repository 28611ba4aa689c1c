"""Rules for ops that pick elements: slices and gathers."""

from typing import Any

import numpy as np

from serving.loaders.tensorflow.analysis.rows.op import Op, rule
from serving.loaders.tensorflow.analysis.rows.values import (
    Coordinates,
    Dim,
    Index,
    Resource,
    Shape,
    Value,
    ZeroPadded,
    across,
    fresh,
    is_joined,
    known,
    require,
    same,
    same_shape,
    varies,
)

ALL = slice(None, None, 1)


def subscripts(op: Op) -> list[Any]:
    """A StridedSlice's subscripts as NumPy writes them, with a slice for each axis left out."""
    found: list[Any] = []
    bounds = zip(*[op.content(place).flat for place in (1, 2, 3)], strict=True)
    for place, (begin, end, step) in enumerate(bounds):
        ellipsis, new, shrink, no_begin, no_end = (
            op.attr(f"{name}_mask").i >> place & 1
            for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        if ellipsis or new or shrink:
            found.append(... if ellipsis else None if new else begin)
        else:
            whole = no_begin or (begin, step) == (0, 1)
            found.append(slice(None if whole else begin, None if no_end else end, step))
    found += [...] * (... not in found)
    left_out = len(op.outline()) - sum(each not in (None, ...) for each in found)
    at = found.index(...)
    return found[:at] + [ALL] * left_out + found[at + 1 :]


def _is_literal(subscript: Any) -> bool:
    parts = _numbers(subscript)
    return all(each is None or isinstance(each, int) for each in parts)


def _numbers(subscript: Any) -> tuple[Any, ...]:
    if isinstance(subscript, slice):
        return subscript.start, subscript.stop, subscript.step
    return (subscript,)


@rule("StridedSlice")
def _strided_slice(op: Op) -> Value:
    picks, content = subscripts(op), op.inputs[0].content
    if content is not None and all(map(_is_literal, picks)):
        return known(content[tuple(picks)])
    dims, result = iter(op.shape()), list[Dim]()
    for pick in picks:
        dim = 1 if pick is None else next(dims)
        if pick in (None, ALL, slice(None, dim, 1)):
            result.append(dim)
            continue
        require(not varies(*_numbers(pick)))
        across(dim)
        if isinstance(pick, slice):
            literal = isinstance(dim, int) and _is_literal(pick)
            result.append(len(range(dim)[pick]) if literal else fresh())  # type: ignore[arg-type]
    role = op.inputs[0].role
    return Value(tuple(result), role=ZeroPadded() if isinstance(role, ZeroPadded) else None)


@rule("Slice")
def _slice(op: Op) -> Value:
    if (content := op.inputs[0].content) is not None:
        bounds = zip(op.ints(1), op.ints(2), strict=True)
        return known(content[tuple(slice(a, None if n < 0 else a + n) for a, n in bounds)])
    result = []
    for dim, begin, size in zip(op.shape(), op.content(1).flat, op.dims(2), strict=True):
        if begin == 0 and size in (-1, dim):
            result.append(dim)
            continue
        require(not varies(begin, size))
        across(dim)
        if size == -1:
            size = dim - begin if isinstance(dim, int) and isinstance(begin, int) else fresh()
        result.append(size)
    return Value(tuple(result))


def _gathered(op: Op, source: Shape, axis: int, batch_dims: int) -> Shape:
    role, picks = op.inputs[1].role, op.outline(1)
    batch_dims = range(len(picks) + 1)[batch_dims - (batch_dims < 0)]
    if isinstance(role, Index):
        require(role.target == source[axis] and not batch_dims)
    else:
        op.shape(1)
        across(source[axis])
    batch = same_shape(source[:batch_dims], picks[:batch_dims])
    return (*batch, *source[batch_dims:axis], *picks[batch_dims:], *source[axis + 1 :])


@rule("GatherV2 Gather")
def _gather(op: Op) -> Value:
    source, newer = op.inputs[0], op.node.op == "GatherV2"
    (axis,) = op.axes(2, len(op.outline())) if newer else (0,)
    batch_dims = op.attr("batch_dims").i if newer else 0
    if source.content is not None and op.inputs[1].content is not None and not batch_dims:
        picks = np.array(op.ints(1), int).reshape(op.content(1).shape)
        return known(np.take(source.content, picks, axis))
    role = source.role
    if isinstance(role, Index | Coordinates) and not axis and isinstance(op.inputs[1].role, Index):
        kept = Index(role.target) if isinstance(role, Index) else Coordinates(role.dense)
        return Value(_gathered(op, op.outline(), 0, batch_dims), role=kept)
    return Value(_gathered(op, op.shape(), axis, batch_dims))


@rule("ResourceGather")
def _gather_from_variable(op: Op) -> Value:
    shape, batch_dims = op.role(0, Resource).shape, op.attr("batch_dims").i
    require(shape and not batch_dims)
    return Value(_gathered(op, shape, 0, 0))


@rule("GatherNd")
def _gather_nd(op: Op) -> Value:
    source, (*picks, depth) = op.shape(0), op.outline(1)
    require(isinstance(depth, int) and depth)
    assert isinstance(depth, int)
    if op.inputs[1].is_plain:
        across(*source[:depth])
    else:
        dense = op.coordinates(1).dense
        same(dense[0], source[0])
        for size, dim in zip(dense[1:], source[1:depth], strict=True):
            require(size == dim or not varies(dim))
    return Value((*picks, *source[depth:]))


@rule("Pack")
def _stack_coordinates(op: Op) -> Value:
    """As in `tf.stack([tf.range(rows), steps], 1)`, which picks one step of each row."""
    index, shape = op.role(0, Index), op.outline(0)
    require(len(shape) == 1 and is_joined(shape[0]) and op.attr("axis").i in (1, -1))
    same_shape(shape, *[op.shape(place) for place in range(1, len(op.inputs))])
    dense = (index.target, *[fresh() for _ in op.inputs[1:]])
    return Value((*shape, len(dense)), role=Coordinates(dense))
