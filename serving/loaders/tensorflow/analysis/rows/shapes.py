"""Rules for ops that make tensors, read their shapes, or rearrange their elements."""

from dataclasses import replace

import numpy as np

from serving.loaders.tensorflow.analysis.rows.op import (
    MAX_CONTENT,
    Op,
    declared_shape,
    inserted,
    replaced,
    rule,
)
from serving.loaders.tensorflow.analysis.rows.values import (
    AllRows,
    Dim,
    Index,
    Kind,
    Lengths,
    Mixes,
    Positions,
    Resource,
    Shape,
    Size,
    Unproven,
    Value,
    ZeroPadded,
    across,
    broadcast,
    divide,
    fresh,
    is_joined,
    kinds,
    known,
    product,
    require,
    same,
    same_shape,
    times,
    varies,
)
from serving.protocol import tensor_proto


@rule("Const")
def _constant(op: Op) -> Value:
    proto = op.attr("value").tensor
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    if np.prod(shape, dtype=float) > MAX_CONTENT:
        return Value(shape)
    return known(tensor_proto.decode(proto, 1 << 20).astype(object))


@rule("VarHandleOp")
def _variable(op: Op) -> Value:
    return Value((), role=Resource(declared_shape(op.attr("shape").shape)))


@rule("VariableV2")
def _old_variable(op: Op) -> Value:
    return Value(declared_shape(op.attr("shape").shape))


@rule("ReadVariableOp")
def _read(op: Op) -> Value:
    return Value(op.role(0, Resource).shape)


@rule("HashTableV2 MutableHashTableV2")
def _table(op: Op) -> Value:
    return Value(role=Resource(()))


@rule("Identity StopGradient PreventGradient Snapshot PlaceholderWithDefault")
def _identity(op: Op) -> Value:
    return op.inputs[0]


@rule("EnsureShape")
def _ensure_shape(op: Op) -> Value:
    wanted, value = declared_shape(op.attr("shape").shape), op.inputs[0]
    if wanted is None or value.shape is None:
        return replace(value, shape=wanted or value.shape)
    pairs = zip(value.shape, wanted, strict=True)
    return replace(value, shape=tuple(same(a, b) if isinstance(b, int) else a for a, b in pairs))


@rule("Shape ShapeN")
def _shape(op: Op) -> list[Value]:
    return [known(op.outline(place)) for place in range(len(op.inputs))]


@rule("Size")
def _size(op: Op) -> Value:
    return known(product(op.outline()))


@rule("Rank")
def _rank(op: Op) -> Value:
    return known(len(op.outline()))


@rule("Fill")
def _fill(op: Op) -> Value:
    op.shared(1)
    return Value(op.dims(0))


@rule("Range")
def _range(op: Op) -> Value:
    (start,), (limit,), (step,) = (op.content(place).flat for place in range(3))
    if all(isinstance(each, int) for each in (start, limit, step)):
        numbers = range(start, limit, step)
        return known(numbers) if len(numbers) <= MAX_CONTENT else Value((len(numbers),))
    if (start, step) != (0, 1) or isinstance(limit, float):
        op.shared(0, 1, 2)
        return Value((fresh(),))
    (size,) = op.dims(1)
    if is_joined(size):
        return Value((size,), role=Index(size, covers=True))
    require(kinds(size) in ([], [Kind.WIDTH]))
    return Value((size,), role=Positions() if varies(size) else None)


def _with_shape(op: Op, shape: Shape) -> Value:
    """The first input's elements, in the same order."""
    value = op.inputs[0]
    if value.content is not None and all(isinstance(dim, int) for dim in shape):
        return known(value.content.reshape(shape))
    if isinstance(value.role, Index | ZeroPadded | AllRows):
        return Value(shape, role=value.role)
    # Lengths and Positions are about one axis, so they last only while that stays whole.
    whole = [dim for dim in op.shape() if dim != 1] == [dim for dim in shape if dim != 1]
    return Value(shape, role=value.role if whole else None)


@rule("ExpandDims")
def _expand(op: Op) -> Value:
    (axis,) = op.ints(1)
    return _with_shape(op, inserted(op.outline(), axis, 1))


@rule("Squeeze")
def _squeeze(op: Op) -> Value:
    shape = op.outline()
    axes = [range(len(shape))[axis] for axis in op.attr("squeeze_dims").list.i]
    if not axes:
        across(*shape)  # A caller's only row would lose its axis.
        require(all(isinstance(dim, int) for dim in shape))
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    across(*[shape[axis] for axis in axes])
    return _with_shape(op, tuple(dim for axis, dim in enumerate(shape) if axis not in axes))


@rule("Reshape")
def _reshape(op: Op) -> Value:
    if op.inputs[0].shape is None:
        op.shared(0, 1)
        return Value(tuple(fresh() if dim == -1 else dim for dim in op.dims(1)))
    return _with_shape(op, reshaped(op.outline(), op.dims(1)))


def reshaped(old: Shape, new: Shape) -> Shape:
    """The new shape with its -1 worked out, if each caller's elements stay that caller's."""
    if -1 in new:
        missing = divide(product(old), product(dim for dim in new if dim != -1))
        if missing is None:
            require(not varies(*old) or varies(*new))
            missing = fresh()
        new = replaced(new, new.index(-1), missing)
    if not varies(*old, *new):
        return new
    found = [[kind for dim in shape for kind in kinds(dim)] for shape in (old, new)]
    if Kind.WIDTH in found[0] + found[1]:
        # The callers' widths differ, so such an axis stays whole, or merges with the rows.
        before, after = ([dim for dim in shape if dim != 1] for shape in (old, new))
        if before != after:
            rows, width = before
            assert isinstance(width, Size)
            require(is_joined(rows) and width == Size(width.symbols[:1]) and len(after) == 1)
            require(after[0] == times(rows, width))
        return new
    require(len(found[0]) == len(found[1]) == 1)
    (axis,), (new_axis,) = ([a for a, dim in enumerate(s) if varies(dim)] for s in (old, new))
    require(_varying_part(old[axis]) == _varying_part(new[new_axis]))
    require(product(old[:axis]) == product(new[:new_axis]))
    # Pooled rows come in no known order, so none may be cut.
    require(found[0] != [Kind.POOL] or old[axis] == new[new_axis])
    return new


def _varying_part(dim: Dim) -> object:
    assert not isinstance(dim, int)
    return [symbol for symbol in dim.symbols if symbol.kind is not Kind.FIXED]


@rule("Transpose")
def _transpose(op: Op) -> Value:
    shape = op.shape()
    return Value(tuple(shape[axis] for axis in op.ints(1)))


@rule("Tile")
def _tile(op: Op) -> Value:
    role = op.inputs[0].role
    shape, counts = op.outline() if isinstance(role, Index) else op.shape(), op.dims(1)
    for dim, count in zip(shape, counts, strict=True):
        if count != 1 and dim != 1:
            across(dim)
            require(not varies(count) or is_joined(count))
    kept = Index(role.target) if isinstance(role, Index) else None
    require(not kept or not any(map(is_joined, counts)))
    return Value(tuple(map(times, counts, shape)), role=kept)


@rule("BroadcastTo")
def _broadcast_to(op: Op) -> Value:
    wanted, role = op.dims(1), op.inputs[0].role
    require(varies(*wanted) or not varies(*op.shape()))
    broadcast(op.shape(), wanted)
    require(all(dim in wanted for dim in op.shape() if varies(dim)))
    return Value(wanted, role=role if isinstance(role, Lengths) and wanted == op.shape() else None)


def _has_content(op: Op, stop: int | None = None) -> bool:
    return any(each.content is not None for each in op.inputs[:stop])


@rule("Pack")
def _stack_sizes(op: Op) -> Value:
    require(_has_content(op))
    contents = [op.content(place) for place in range(len(op.inputs))]
    return known(np.stack(contents, op.attr("axis").i))


@rule("Pack")
def _stack(op: Op) -> Value:
    return Value(inserted(same_shape(*op.shapes()), op.attr("axis").i, len(op.inputs)))


@rule("ConcatV2")
def _concatenate_sizes(op: Op) -> Value:
    require(_has_content(op, -1))
    contents = [op.content(place) for place in range(len(op.inputs) - 1)]
    return known(np.concatenate(contents, op.ints(-1)[0]))


@rule("ConcatV2")
def _concatenate(op: Op) -> Value:
    shapes = op.shapes(-1)
    (axis,) = op.axes(-1, len(shapes[0]))
    sizes = [shape[axis] for shape in shapes]
    across(*sizes)
    numbers = [size for size in sizes if isinstance(size, int)]
    rest = same_shape(*[replaced(shape, axis) for shape in shapes])
    return Value(inserted(rest, axis, sum(numbers) if numbers == sizes else fresh()))


@rule("Unpack")
def _unstack(op: Op) -> list[Value]:
    if (content := op.inputs[0].content) is not None:
        return [known(each) for each in np.moveaxis(content, op.attr("axis").i, 0)]
    shape = op.shape()
    axis = range(len(shape))[op.attr("axis").i]
    across(shape[axis])
    parts: list[Value] = [Value(replaced(shape, axis))] * op.attr("num").i
    return parts


@rule("Split")
def _split(op: Op) -> list[Value]:
    shape, count = op.shape(1), op.attr("num_split").i
    (axis,) = op.axes(0, len(shape))
    across(shape[axis])
    size = divide(shape[axis], count)
    parts: list[Value] = [Value(replaced(shape, axis, fresh() if size is None else size))] * count
    return parts


@rule("SplitV")
def _split_unevenly(op: Op) -> list[Value]:
    shape, sizes = op.shape(), op.dims(1)
    (axis,) = op.axes(2, len(shape))
    across(shape[axis], *sizes)
    return [Value(replaced(shape, axis, fresh() if size == -1 else size)) for size in sizes]


@rule("Pad PadV2 MirrorPad")
def _pad(op: Op) -> Value:
    op.shared(*range(2, len(op.inputs)))
    result = []
    for dim, margins in zip(op.shape(), op.content(1).tolist(), strict=True):
        if margins == [0, 0]:
            result.append(dim)
        elif isinstance(dim, int) and all(isinstance(each, int) for each in margins):
            result.append(dim + sum(margins))
        elif varies(dim, *margins):
            raise Mixes if all(isinstance(each, int) for each in margins) else Unproven
        else:
            result.append(fresh())
    return Value(tuple(result))
