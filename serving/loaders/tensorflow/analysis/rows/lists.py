"""Rules for tensor lists, in which loops read and collect their steps or their rows."""

from dataclasses import replace

from serving.loaders.tensorflow.analysis.rows.op import Op, rule
from serving.loaders.tensorflow.analysis.rows.values import (
    Below,
    Cursor,
    Items,
    Kind,
    Shape,
    Value,
    fresh,
    kinds,
    known,
    require,
    same,
    varies,
)


def _declared(op: Op, place: int) -> Shape | None:
    """An `element_shape` input. A scalar stands for any rank."""
    return op.dims(place) if op.outline(place) else None


def _fitted(element: Shape | None, declared: Shape | None) -> Shape | None:
    """TensorFlow fails the op unless the two agree."""
    if declared is None:
        return element
    if element is None:
        return tuple(fresh() if dim == -1 else dim for dim in declared)
    return tuple(a if b == -1 else same(a, b) for a, b in zip(element, declared, strict=True))


@rule("TensorListFromTensor")
def _from_tensor(op: Op) -> Value:
    length, *element = op.shape()
    require(kinds(length) in ([], [Kind.ROWS]))
    declared = _declared(op, 1)
    return Value((), role=Items(length, _fitted(tuple(element), declared), declared))


@rule("TensorListReserve")
def _reserve(op: Op) -> Value:
    (length,) = op.dims(1)
    require(kinds(length) in ([], [Kind.ROWS]))
    return Value((), role=Items(length, None, _declared(op, 0)))


@rule("TensorListLength")
def _length(op: Op) -> Value:
    return known(op.role(0, Items).length)


def _place(op: Op, items: Items) -> None:
    if varies(items.length):
        require(op.role(1, Cursor).rows == items.length)
    else:
        op.shared(1)


@rule("TensorListGetItem")
def _get(op: Op) -> Value:
    items = op.role(0, Items)
    _place(op, items)
    require(items.element is not None and not items.filler)
    return Value(_fitted(items.element, _declared(op, 2)))


@rule("TensorListSetItem")
def _set(op: Op) -> Value:
    items = op.role(0, Items)
    _place(op, items)
    require(not op.attr("resize_if_index_out_of_bounds").b)
    if varies(items.length):
        op.shared(2)
        require(items.filler)
        # Stacking fails unless all rows have one shape, so the rank need not be known yet.
        return Value((), role=replace(items, element=op.inputs[2].shape, is_set=True))
    element = _fitted(op.shape(2), items.declared)
    return Value((), role=replace(items, element=either(items.element, element)))


def either(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of a list's elements, some of which have each."""
    if a is None or b is None:
        return b if a is None else a
    require(len(a) == len(b))
    require(all(x == y or not varies(x, y) for x, y in zip(a, b, strict=True)))
    return tuple(x if x == y else fresh() for x, y in zip(a, b, strict=True))


@rule("TensorListStack")
def _stack(op: Op) -> Value:
    items = op.role(0, Items)
    require(not items.filler and (items.element is not None or items.is_set))
    if op.attr("num_elements").i >= 0:
        same(items.length, op.attr("num_elements").i)
    element = _fitted(items.element, _declared(op, 1))
    require(element is not None)
    return Value((items.length, *(element or ())))


@rule("Less")
def _rows_left(op: Op) -> Value:
    require(op.role(0, Cursor).rows is None and op.outline(1) == ())
    (rows,) = op.dims(1)
    require(kinds(rows) == [Kind.ROWS])
    return Value((), role=Below(rows))


@rule("LogicalAnd")
def _both_have_rows_left(op: Op) -> Value:
    require(op.role(0, Below) == op.role(1, Below))
    return op.inputs[0]
