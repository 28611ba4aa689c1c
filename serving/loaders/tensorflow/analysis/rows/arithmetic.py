"""Rules for ops that work element by element, or along some axes, and for arithmetic on sizes."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from serving.loaders.tensorflow.analysis.rows.op import (
    INDEX_TYPES,
    Op,
    inserted,
    replaced,
    rule,
)
from serving.loaders.tensorflow.analysis.rows.values import (
    AllRows,
    Kind,
    Mixes,
    Resource,
    Size,
    Value,
    ZeroPadded,
    across,
    broadcast,
    divide,
    fresh,
    kinds,
    known,
    product,
    require,
    same,
    same_shape,
    times,
    varies,
)

_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
_COMPARISONS = {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}


@rule(" ".join(_ON_INTEGERS))
def _on_sizes(op: Op) -> Value:
    require(op.attr("T").type in INDEX_TYPES)
    require(any(each.content is not None for each in op.inputs))
    combine = np.frompyfunc(lambda a, b: _combine(op.node.op, a, b), 2, 1)
    return known(combine(op.content(0), op.content(1)))


def _combine(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        result = _ON_INTEGERS[name](a, b)
        require(abs(result) < 2**31)
        return result
    if name == "Mul":
        return times(a, b)
    if name == "FloorDiv" and (quotient := divide(a, b)) is not None:
        return quotient
    if name in ("Add", "AddV2", "Sub") and isinstance(b, int) and varies(a):
        return replace(a, offset=_ON_INTEGERS[name](a.offset, b))
    if a == b and name in (*_COMPARISONS, "Maximum", "Minimum"):
        return _ON_INTEGERS[name](0, 0) if name in _COMPARISONS else a
    if not varies(a, b):
        require(name not in _COMPARISONS)
        return fresh(Kind.NUMBER)
    # What is left compares a size that varies with a number that it can never be below.
    size, bound = (a, b) if isinstance(a, Size) else (b, a)
    require(isinstance(bound, int) and size.factor > 0)
    require(all(each.kind is not Kind.NUMBER for each in size.symbols))
    least = size.offset + all(each.kind is Kind.ROWS for each in size.symbols)
    if name == "Maximum" and bound <= least:
        return size
    require(name in _COMPARISONS and bound <= least)
    compare = _ON_INTEGERS[name]
    results = {compare(n, bound) if size is a else compare(bound, n) for n in (least, least + 1)}
    require(len(results) == 1)
    return results.pop()


@rule("""Abs Neg Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Floor Ceil Round Rint
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Lgamma Digamma
    Sigmoid Relu Relu6 LeakyRelu Elu Selu Softplus Softsign IsNan IsInf IsFinite LogicalNot Invert
    ZerosLike OnesLike Bucketize CheckNumerics FakeQuantWithMinMaxArgs Real Imag ComplexAbs
    AsString StringToNumber StringLower StringUpper StringStrip StringLength StaticRegexReplace
    StaticRegexFullMatch StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    EncodeBase64 DecodeBase64 UnicodeTranscode""")
def _unary(op: Op) -> Value:
    return Value(op.shape())


@rule("""Add AddV2 Sub Mul Div RealDiv DivNoNan MulNoNan FloorDiv FloorMod TruncateDiv Pow Atan2
    Xlogy Xdivy Maximum Minimum SquaredDifference Less LessEqual Greater GreaterEqual
    LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift Complex SelectV2
    Equal NotEqual""")
def _broadcasting(op: Op) -> Value:
    if op.node.op in ("Equal", "NotEqual") and not op.attr("incompatible_shape_error").b:
        first, second = op.shapes()  # Shapes that do not fit would give a scalar.
        require(first == second or not first or not second)
    return Value(broadcast(*op.shapes()))


@rule("AddN")
def _alike(op: Op) -> Value:
    return Value(same_shape(*op.shapes()))


@rule("StringJoin ClipByValue")
def _alike_or_scalar(op: Op) -> Value:
    return Value(same_shape(*filter(None, op.shapes())))


@rule("RegexReplace RegexFullMatch FakeQuantWithMinMaxVars Substr")
def _with_scalar_settings(op: Op) -> Value:
    first, *settings = op.shapes()
    require(not any(settings))
    return Value(first)


@rule("Select")
def _select(op: Op) -> Value:
    """A condition that is a vector chooses whole rows."""
    chooser, shape = op.shape(0), same_shape(op.shape(1), op.shape(2))
    same_shape(chooser, shape[: len(chooser)])
    return Value(shape)


@rule("Cast")
def _cast(op: Op) -> Value:
    if op.attr("SrcT").type in INDEX_TYPES and op.attr("DstT").type in INDEX_TYPES:
        content = op.inputs[0].content
        numbers = [
            each for each in (() if content is None else content.flat) if isinstance(each, int)
        ]
        require(all(abs(each) < 2**31 for each in numbers))
        return op.inputs[0]
    return Value(op.shape(), role=ZeroPadded() if _is_zero_padded(op.inputs[0]) else None)


@rule("LookupTableFindV2")
def _lookup(op: Op) -> Value:
    require(op.role(0, Resource).shape == () and op.shape(2) == ())
    return Value(op.shape(1))


def _is_zero_padded(value: Value) -> bool:
    return isinstance(value.role, ZeroPadded)


@rule("Prod All")
def _reduce_sizes(op: Op) -> Value:
    content = op.inputs[0].content
    require(content is not None and content.ndim < 2 and not op.attr("keep_dims").b)
    require(len(op.ints(1)) == op.content(0).ndim)
    numbers = list(op.content(0).flat)
    return known(product(numbers) if op.node.op == "Prod" else all(numbers))


@rule("Sum Mean Prod Min Max All Any EuclideanNorm ReduceJoin")
def _reduce(op: Op) -> Value:
    value, name = op.inputs[0], op.node.op
    holds_for_all = name == "All" and isinstance(value.role, AllRows)
    shape = op.outline() if holds_for_all else op.shape()
    axes = op.axes(1, len(shape))
    require(axes or name != "ReduceJoin")
    for axis in axes:
        if name == "All" and varies(shape[axis]):
            holds_for_all = True
        elif not (name in ("Sum", "Any") and _is_zero_padded(value) and _is_width(shape[axis])):
            across(shape[axis])
    kept = [1 if axis in axes else dim for axis, dim in enumerate(shape)]
    if not op.attr("keep_dims").b:
        kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
    if holds_for_all and varies(*kept):
        raise Mixes
    return Value(tuple(kept), role=AllRows() if holds_for_all else None)


def _is_width(dim: object) -> bool:
    return kinds(dim) == [Kind.WIDTH]


@rule("LogicalAnd")
def _both_hold(op: Op) -> Value:
    require(all(isinstance(each.role, AllRows) or each.is_shared for each in op.inputs))
    return Value(broadcast(op.outline(0), op.outline(1)), role=AllRows())


@rule("ArgMax ArgMin")
def _arg_reduce(op: Op) -> Value:
    shape = op.shape()
    (axis,) = op.axes(1, len(shape))
    across(shape[axis])
    return Value(replaced(shape, axis))


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2")
def _along_axes(op: Op) -> Value:
    shape = op.shape()
    across(*[shape[axis] for axis in op.axes(1, len(shape))])
    return Value(shape)


@rule("Softmax LogSoftmax")
def _along_last_axis(op: Op) -> Value:
    across(op.shape()[-1])
    return Value(op.shape())


@rule("TopKV2")
def _top_k(op: Op) -> list[Value]:
    shape, (count,) = op.shape(), op.dims(1)
    across(shape[-1], count)
    require(op.attr("sorted").b)
    return [Value((*shape[:-1], count))] * 2


@rule("MatrixBandPart")
def _band(op: Op) -> Value:
    op.shared(1, 2)
    across(*op.shape()[-2:])
    return Value(op.shape())


@rule("OneHot")
def _one_hot(op: Op) -> Value:
    op.shared(1, 2, 3)
    return Value(inserted(op.shape(), op.attr("axis").i, *op.dims(1)))


@rule("DecodeRaw")
def _decode_raw(op: Op) -> Value:
    """It fails unless all the strings have one length."""
    require(Kind.ENTRIES not in [kind for dim in op.shape() for kind in kinds(dim)])
    require(not any(map(_is_width, op.shape())))
    return Value((*op.shape(), fresh()))


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Value:
    shape = op.shape()
    across(shape[op.attr("seq_dim").i])
    same(shape[op.attr("batch_dim").i], *op.shape(1))
    return Value(shape)
