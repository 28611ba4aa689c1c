"""Rules for sparse and ragged tensors, whose rows have different numbers of entries."""

from dataclasses import replace

from serving.loaders.tensorflow.analysis.rows.indexing import ALL, subscripts
from serving.loaders.tensorflow.analysis.rows.op import Op, declared_shape, rule
from serving.loaders.tensorflow.analysis.rows.shapes import reshaped
from serving.loaders.tensorflow.analysis.rows.values import (
    Coordinates,
    Dim,
    Index,
    Kind,
    Lengths,
    Positions,
    Shape,
    Size,
    Splits,
    Value,
    ZeroPadded,
    across,
    broadcast,
    fresh,
    is_joined,
    kinds,
    known,
    require,
    same,
    varies,
)


def _new_sparse(rows: Dim) -> list[Value]:
    """Indices, values and dense shape."""
    require(is_joined(rows))
    entries, dense = fresh(Kind.ENTRIES), (rows, fresh(Kind.WIDTH))
    return [Value((entries, 2), role=Coordinates(dense)), Value((entries,)), known(dense)]


def _splits(rows: Dim, entries: Dim) -> Value:
    require(is_joined(rows))
    assert isinstance(rows, Size)
    return Value((replace(rows, offset=1),), role=Splits(entries))


def _rows_of(op: Op, place: int, entries: Dim) -> Dim:
    """The number of rows that an input of row splits divides `entries` into."""
    require(op.role(place, Splits) == Splits(entries))
    (size,) = op.outline(place)
    assert isinstance(size, Size)
    return replace(size, offset=0)


def _dense_shape(op: Op, indices: int, shape: int) -> Shape:
    """The shape that a sparse tensor is given, if its indices fit that in each caller's own run."""
    own, given = op.coordinates(indices).dense, op.dims(shape)
    same(own[0], given[0])
    for size, dim in zip(own[1:], given[1:], strict=True):
        require(size == dim or not varies(dim))
    return given


def _entries(op: Op, indices: int, values: int) -> None:
    (count,) = op.shape(values)
    same(op.outline(indices)[0], count)


@rule("StringSplit StringSplitV2")
def _split_strings(op: Op) -> list[Value]:
    op.shared(1)
    return _new_sparse(*op.shape())


@rule("ParseExample ParseExampleV2")
def _parse_examples(op: Op) -> list[Value]:
    (rows,) = op.shape()
    op.shared(*range(1, len(op.inputs)))
    require(kinds(rows) == [Kind.ROWS] and op.shape(1) == (0,))  # No names.
    sparse = [_new_sparse(rows) for _ in op.attr("sparse_types").list.type]
    shapes, dense = op.attr("dense_shapes").list.shape, []
    for place, proto in enumerate(shapes, len(op.inputs) - len(shapes)):
        shape = declared_shape(proto)
        assert shape is not None
        if shape and not isinstance(shape[0], int):
            padding = ZeroPadded() if op.is_zero(place) else None
            dense.append(Value((rows, fresh(Kind.WIDTH), *shape[1:]), role=padding))
        else:
            dense.append(Value((rows, *shape)))
    kinds_of_ragged = op.attr("ragged_value_types").list.type if op.node.op[-1] == "2" else ()
    ragged = [fresh(Kind.ENTRIES) for _ in kinds_of_ragged]
    return [
        *[each[part] for part in range(3) for each in sparse],
        *dense,
        *[Value((entries,)) for entries in ragged],
        *[_splits(rows, entries) for entries in ragged],
    ]


@rule("StringNGrams")
def _ngrams(op: Op) -> list[Value]:
    # With padding, an empty row has n-grams only if another row is not empty.
    require(not op.attr("pad_width").i and not op.attr("preserve_short_sequences").b)
    entries = fresh(Kind.ENTRIES)
    return [Value((entries,)), _splits(_rows_of(op, 1, *op.shape(0)), entries)]


@rule("Where")
def _where(op: Op) -> Value:
    shape, role = op.shape(), op.inputs[0].role
    if not varies(*shape):
        return Value((fresh(), len(shape)))
    found = [kind for dim in shape for kind in kinds(dim)]
    require(kinds(shape[0])[:1] in ([Kind.ROWS], [Kind.ENTRIES]) and Kind.POOL not in found)
    require(Kind.WIDTH not in found or isinstance(role, ZeroPadded))
    require(is_joined(shape[0]) or len(shape) == 1)
    count = (isinstance(role, ZeroPadded) and role.true_count) or fresh(Kind.ENTRIES)
    return Value((count, len(shape)), role=Coordinates(shape) if shape[1:] else Index(shape[0]))


@rule("Unique")
def _unique(op: Op) -> list[Value]:
    (size,) = op.shape()
    # Floats that are equal may differ, as 0 and -0 do.
    require(is_joined(size) and op.attr("T").type in (3, 7, 9))  # DT_INT32, DT_STRING, DT_INT64
    pool = fresh(Kind.POOL)
    return [Value((pool,)), Value((size,), role=Index(pool))]


@rule("StridedSlice")
def _columns(op: Op) -> Value:
    role, (entries, rank) = op.coordinates(0), op.outline()
    first, pick = subscripts(op)
    assert isinstance(rank, int)
    require(first == ALL)
    columns = range(rank)[pick]
    if columns in (0, range(1)):
        shape = (entries,) if columns == 0 else (entries, 1)
        return Value(shape, role=Index(role.dense[0], role.covers))
    if isinstance(columns, int):
        return Value((entries,))
    require(0 not in columns)
    return Value((entries, len(columns)))


@rule("StridedSlice")
def _starts_or_ends(op: Op) -> Value:
    entries, (pick,) = op.role(0, Splits).entries, subscripts(op)
    require(pick in (slice(1, None, 1), slice(None, -1, 1)))
    part = "ends" if pick.start else "starts"
    return Value((_rows_of(op, 0, entries),), role=Splits(entries, part))


@rule("Sub")
def _lengths(op: Op) -> Value:
    ends, starts = op.role(0, Splits), op.role(1, Splits)
    require((ends.part, starts) == ("ends", Splits(ends.entries, "starts")))
    require(op.outline(0) == op.outline(1) and _same_splits(op))
    return Value(op.outline(), role=Lengths(ends.entries))


def _same_splits(op: Op) -> bool:
    """Two ways to divide the same entries could give negative lengths."""
    ends, starts = (node.inputs[:1] for node, _ in op.node.inputs)
    return bool(ends) and ends == starts


@rule("Cumsum")
def _ends(op: Op) -> Value:
    require(len(op.shape()) == 1 and not op.attr("exclusive").b and not op.attr("reverse").b)
    return Value(op.shape(), role=Splits(op.role(0, Lengths).entries, "ends"))


@rule("ConcatV2")
def _splits_from_ends(op: Op) -> Value:
    ends = op.role(1, Splits)
    require(len(op.inputs) == 3 and op.ints(0) == [0] and ends.part == "ends")
    (rows,) = op.outline(1)
    return _splits(rows, ends.entries)


@rule("Max")
def _longest(op: Op) -> Value:
    (rows,) = op.shape()
    require(kinds(rows) == [Kind.ROWS] and op.ints(1) and not op.attr("keep_dims").b)
    return known(op.role(0, Lengths).width)


@rule("Less", first=True)
def _sequence_mask(op: Op) -> Value:
    op.role(0, Positions)
    lengths, shape = op.role(1, Lengths), broadcast(*op.shapes())
    require(shape[1:] == (lengths.width,) and is_joined(shape[0]))
    return Value(shape, role=ZeroPadded(lengths.entries))


@rule("SparseFillEmptyRows")
def _fill_empty_rows(op: Op) -> list[Value]:
    _entries(op, 0, 1)
    op.shared(3)
    dense, entries = _dense_shape(op, 0, 2), fresh(Kind.ENTRIES)
    # An entry that is added may lie outside its caller's width.
    role = Coordinates((dense[0], *[fresh() for _ in dense[1:]]), covers=True)
    return [Value((entries, len(dense)), role=role), Value((entries,)), Value(dense[:1])]


@rule("SparseReshape")
def _sparse_reshape(op: Op) -> list[Value]:
    old = _dense_shape(op, 0, 1)
    new = reshaped(old, op.dims(2))
    # Only if the indices are known to lie within the old shape.
    require(new[0] == old[0] and old == op.coordinates(0).dense)
    role = Coordinates(new, op.coordinates(0).covers)
    return [Value((op.outline(0)[0], len(new)), role=role), known(new)]


@rule("SparseToDense")
def _sparse_to_dense(op: Op) -> Value:
    op.shared(3)
    if op.shape(2):
        _entries(op, 0, 2)
    return Value(_dense_shape(op, 0, 1), role=ZeroPadded() if op.is_zero(3) else None)


@rule("SparseReduceSum SparseReduceMax")
def _sparse_reduce(op: Op) -> Value:
    _entries(op, 0, 1)
    dense = _dense_shape(op, 0, 2)
    axes = op.axes(3, len(dense))
    across(*dense[: 0 in axes])
    require(axes and dense == op.coordinates(0).dense)
    kept = [1 if axis in axes else dim for axis, dim in enumerate(dense)]
    rest = [dim for axis, dim in enumerate(dense) if axis not in axes]
    return Value(tuple(kept if op.attr("keep_dims").b else rest), role=ZeroPadded())


@rule("SparseTensorDenseMatMul")
def _sparse_product(op: Op) -> Value:
    _entries(op, 0, 1)
    op.shared(3)
    rows, inner = _dense_shape(op, 0, 2)
    across(inner)
    require(not op.attr("adjoint_a").b)
    return Value((rows, op.shape(3)[not op.attr("adjoint_b").b]))


def _segments(op: Op, place: int) -> Index:
    index: Index = op.role(place, Index)
    require(is_joined(index.target) and len(op.outline(place)) == 1)
    return index


@rule("SegmentSum SegmentMean SegmentMax SegmentMin")
def _reduce_segments(op: Op) -> Value:
    index, (entries, *rest) = _segments(op, 1), op.shape(0)
    same(entries, *op.outline(1))
    across(*[index.target] * (not index.covers))  # The last rows are missing if they are empty.
    return Value((index.target, *rest))


@rule("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def _reduce_unsorted_segments(op: Op) -> Value:
    index, (entries, *rest) = _segments(op, 1), op.shape(0)
    same(entries, *op.outline(1))
    return Value((same(index.target, *op.dims(2)), *rest))


@rule("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")
def _gather_and_reduce_segments(op: Op) -> Value:
    index, (size, *rest), picks = _segments(op, 2), op.shape(0), op.inputs[1]
    if isinstance(picks.role, Index):
        require(picks.role.target == size)
    else:
        across(size, *op.shape(1)[1:])
    same(*op.outline(1), *op.outline(2))
    across(*[index.target] * (not index.covers))
    return Value((index.target, *rest))


@rule("DenseBincount")
def _count_in_rows(op: Op) -> Value:
    rows, width = op.shape(0)
    across(width, *op.dims(1))
    require(op.shape(2) in ((0,), (rows, width)))
    return Value((rows, *op.dims(1)))


@rule("DenseBincount")
def _lengths_from_rows(op: Op) -> Value:
    index = _segments(op, 0)
    require(op.shape(2) == (0,) and not op.attr("binary_output").b)
    return Value((same(index.target, *op.dims(1)),), role=Lengths(*op.outline(0)))


@rule("RaggedBincount")
def _count_in_ragged_rows(op: Op) -> Value:
    op.shared(2)
    require(op.shape(3) in ((0,), op.shape(1)))
    return Value((_rows_of(op, 0, *op.shape(1)), *op.dims(2)))


@rule("RaggedTensorToTensor")
def _ragged_to_dense(op: Op) -> Value:
    (entries, *rest), kinds_of_rows = op.shape(1), list(op.attr("row_partition_types").list.s)
    require(op.shape(2) == () and not varies(*rest))
    if kinds_of_rows == [b"ROW_SPLITS"]:
        rows = _rows_of(op, 3, entries)
    else:
        require(kinds_of_rows == [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"])
        rows = same(_segments(op, 4).target, *op.dims(3))
        same(entries, *op.outline(4))
    wanted = op.dims(0) if op.outline(0) else (-1,) * (2 + len(rest))
    # A number that is not a literal could be -1, which asks for the longest row's width.
    require(op.inputs[0].content is not None and wanted[0] in (-1, rows))
    require(all(isinstance(dim, int) for dim in wanted[1:]))
    sizes = zip(wanted[1:], (fresh(Kind.WIDTH), *rest), strict=True)
    shape = (rows, *[own if dim == -1 else dim for dim, own in sizes])
    return Value(shape, role=ZeroPadded() if op.is_zero(2) else None)


@rule("RaggedTensorToSparse")
def _ragged_to_sparse(op: Op) -> list[Value]:
    (entries,) = op.shape(1)
    require(len(op.inputs) == 2)
    dense = (_rows_of(op, 0, entries), fresh(Kind.WIDTH))
    return [Value((entries, 2), role=Coordinates(dense)), Value((entries,)), known(dense)]
