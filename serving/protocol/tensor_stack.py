"""Decodes many TensorProtos of one dtype and shape as one array. Each loop over them is C's."""

import math
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from serving.core.tensors import Tensor
from serving.protocol import protos, tensor_proto
from serving.protocol.signature import PROTO_TYPES


@lru_cache(1024)
def _shape(head: bytes, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Of a message that holds this dtype, a shape with values in it, and nothing else."""
    proto = protos.TensorProto.FromString(head)
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    if proto.dtype != PROTO_TYPES[dtype] or len(proto.ListFields()) != 2 or min(shape) <= 0:
        raise ValueError("It is not a plain tensor.")
    return shape


def decode(serialized: list[bytes], dtype: np.dtype[Any]) -> Tensor:
    """The first axis has one entry for each. Raises unless all are written alike, and in full."""
    first = serialized[0]
    head = first[: 4 + first[3]]  # Two tags, the dtype, the size of the shape, and the shape.
    shape = _shape(head, dtype)
    for as_content in (True, False) if dtype.kind not in "Ob" else ():
        start, size = tensor_proto.head(dtype, shape, as_content)
        if size and first.startswith(start):
            return _raw(serialized, start, size).view(dtype).reshape(-1, *shape)
    if not all(map(bytes.startswith, serialized, repeat(head))):
        raise ValueError("Their shapes differ.")
    return _merged(serialized, len(head), dtype, math.prod(shape)).reshape(-1, *shape)


def _raw(serialized: list[bytes], start: bytes, size: int) -> Tensor:
    if set(map(len, serialized)) != {len(start) + size}:
        raise ValueError("Their sizes differ.")
    table = np.ndarray((len(serialized), len(start) + size), np.uint8, b"".join(serialized))
    if table[:, : len(start)].tobytes() != start * len(serialized):
        raise ValueError("Their shapes differ.")
    return table[:, len(start) :].copy()


def _merged(serialized: list[bytes], skip: int, dtype: np.dtype[Any], count: int) -> Tensor:
    """Merging messages joins their values. After each, there must be just `count` more."""
    merged, name = protos.TensorProto(), tensor_proto.FIELDS[dtype]
    rests = map(itemgetter(slice(skip, None)), serialized)
    merged.MergeFromString(next(rests))
    values = getattr(merged, name)
    totals = [len(values)]
    steps = zip(map(merged.MergeFromString, rests), map(len, repeat(values)), strict=False)
    totals += map(itemgetter(1), steps)
    whole = len(merged.ListFields()) == 1 and dtype.kind != "c"
    if not whole or totals != list(range(count, count * len(serialized) + 1, count)):
        raise ValueError("One has other values than its shape says.")
    return tensor_proto.typed_values(merged, dtype)
