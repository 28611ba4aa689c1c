"""Rules for matrix products, convolutions and the other layers of a network."""

from collections import defaultdict
from collections.abc import Sequence

from serving.loaders.tensorflow.analysis.rows.op import Op, replaced, rule
from serving.loaders.tensorflow.analysis.rows.values import (
    Dim,
    Kind,
    Shape,
    Size,
    Value,
    across,
    broadcast,
    fresh,
    require,
    same,
    times,
    varies,
)


def _contract(operands: Sequence[tuple[str, Shape]], result: str) -> Value:
    """Einstein summation, with `.` for any number of axes."""
    dims: dict[str, list[Dim]] = defaultdict(list)
    rest: list[Shape] = [()]
    for labels, shape in operands:
        require(len(set(labels)) == len(labels))
        if "." in labels:
            start = labels.index(".")
            end = len(shape) - (len(labels) - start - 1)
            require(start <= end)
            rest.append(shape[start:end])
            labels, shape = labels.replace(".", ""), shape[:start] + shape[end:]
        for label, dim in zip(labels, shape, strict=True):
            dims[label].append(dim)
    across(*[dim for label, each in dims.items() if label not in result for dim in each])
    require("." in result or not broadcast(*rest))
    parts = [broadcast(*rest) if label == "." else (same(*dims[label]),) for label in result]
    return Value(sum(parts, ()))


@rule("Einsum")
def _einsum(op: Op) -> Value:
    operands, result = op.attr("equation").s.decode().replace("...", ".").split("->")
    return _contract(list(zip(operands.split(","), op.shapes(), strict=True)), result)


@rule("MatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(op: Op) -> Value:
    flags = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    left, right = (op.attr(flag).b for flag in flags)
    operands = [(".ji" if left else ".ij", op.shape(0)), (".kj" if right else ".jk", op.shape(1))]
    return _contract(operands, ".ik")


def _channel_axis(op: Op) -> int:
    return 1 if op.attr("data_format").s.startswith(b"NC") else len(op.shape()) - 1


@rule("BiasAdd")
def _bias(op: Op) -> Value:
    op.shared(1)
    across(op.shape()[_channel_axis(op)])
    return Value(op.shape())


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(op: Op) -> Value:
    shape, axis = op.shape(), _channel_axis(op)
    op.shared(3, 4)
    if op.attr("is_training").b:  # Keras 2 normalizes layers so, with the rows as channels.
        across(*replaced(shape, axis))
        same(shape[axis], *op.shape(1), *op.shape(2))
        require(not varies(shape[axis]) or op.shape(3) == op.shape(4) == (0,))
    else:
        op.shared(1, 2)
        across(shape[axis])
    return Value(shape)


def _slide(op: Op, window: Sequence[Dim], channels: Dim, dilations: Sequence[int] = ()) -> Value:
    """`window` has a size for each spatial axis."""
    shape, axis = op.shape(), _channel_axis(op)
    require(len(shape) == len(window) + 2)
    across(*shape[1:])
    strides, padding, result = op.attr("strides").list.i, op.attr("padding").s, list(shape)
    require(strides[0] == strides[axis] == 1)
    result[axis] = channels
    for place, size in zip(replaced(tuple(range(len(shape))), axis)[1:], window, strict=True):
        assert isinstance(place, int)
        dim, stride = shape[place], strides[place]
        if padding == b"SAME" and (stride == 1 or isinstance(dim, int)):
            result[place] = -(-dim // stride) if isinstance(dim, int) else dim
        elif padding == b"VALID" and isinstance(dim, int) and isinstance(size, int):
            reach = (size - 1) * (dilations[place] if dilations else 1)
            result[place] = max(-((reach - dim) // stride), 0)
        else:
            result[place] = fresh()
    return Value(tuple(result))


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def _convolution(op: Op) -> Value:
    op.shared(1)
    *window, given, made = op.shape(1)
    channels = times(given, made) if op.node.op.startswith("Depthwise") else made
    return _slide(op, window, channels, op.attr("dilations").list.i)


@rule("MaxPool AvgPool MaxPool3D AvgPool3D")
def _pool(op: Op) -> Value:
    sizes, axis = tuple(op.attr("ksize").list.i), _channel_axis(op)
    require(sizes[0] == sizes[axis] == 1)
    return _slide(op, replaced(sizes, axis)[1:], op.shape()[axis])


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: Op) -> Value:
    op.shared(1)
    wanted, given = op.dims(0), op.shape(2)
    require(len(wanted) == len(given))
    across(*wanted[1:], *given[1:])
    return Value((same(wanted[0], given[0]), *wanted[1:]))


@rule("ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea")
def _resize(op: Op) -> Value:
    op.shared(1)
    rows, *image, channels = op.shape()
    across(*image, channels)
    return Value((rows, *op.dims(1), channels))


@rule("LRN")
def _within_images(op: Op) -> Value:
    across(*op.shape()[1:])
    return Value(op.shape())


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks(op: Op) -> Value:
    """A dilated convolution moves blocks of each image onto the batch axis, and back."""
    (rows, *rest), block = op.shape(), op.ints(1)
    op.shared(2)
    across(*rest)
    require(varies(rows))
    margins = op.content(2).tolist()
    spreading = op.node.op == "SpaceToBatchND"
    for axis, (size, margin) in enumerate(zip(block, margins, strict=True)):
        dim = rest[axis]
        if isinstance(dim, int) and all(isinstance(each, int) for each in margin):
            rest[axis] = (dim + sum(margin)) // size if spreading else dim * size - sum(margin)
        else:
            rest[axis] = fresh()
    if spreading:
        return Value((fresh(Kind.POOL, (rows, block)), *rest))
    assert isinstance(rows, Size)
    (symbol,) = rows.symbols
    require(rows.factor == 1 and symbol.origin and symbol.origin[1] == block)
    return Value((symbol.origin[0], *rest))
