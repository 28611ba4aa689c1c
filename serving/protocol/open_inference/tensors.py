"""The protocol's datatypes, and its raw form of a tensor."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from serving.core.tensors import BFLOAT16, MAX_RANK, STRING, Tensor, TensorSpec
from serving.errors import Code, ServingError, invalid
from serving.protocol.wire import Buffer

DATATYPES: dict[np.dtype[Any] | None, str] = {
    **{np.dtype(f"{u}int{n}"): f"{u.upper()}INT{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
    **{np.dtype(f"float{n}"): f"FP{n}" for n in (16, 32, 64)},
    np.dtype(bool): "BOOL",
    BFLOAT16: "BF16",
    STRING: "BYTES",
}
_LENGTH = struct.Struct("<I")
_STRING_BYTES = 32  # What each takes in memory, beyond its text.


def datatype(name: str, dtype: np.dtype[Any]) -> str:
    if dtype not in DATATYPES:
        raise ServingError(Code.UNIMPLEMENTED, f"The protocol has no type for {name!r}: {dtype}.")
    return DATATYPES[dtype]


def checked(spec: TensorSpec, given: object, shape: Sequence[int], max_bytes: int) -> np.dtype[Any]:
    """The dtype of an input that is sent with this datatype and shape."""
    if spec.dtype is None or spec.dtype not in DATATYPES:
        raise invalid("Its type cannot be sent.")
    if given != DATATYPES[spec.dtype]:
        raise invalid(f"Its datatype must be {DATATYPES[spec.dtype]}, not {str(given)[:40]!r}.")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise invalid(f"Its shape must be at most {MAX_RANK} sizes, and none negative.")
    # An empty tensor counts by its other sizes: an op that reduces the empty axis allocates them.
    itemsize = _STRING_BYTES if spec.dtype == STRING else spec.dtype.itemsize
    if math.prod(filter(None, shape)) * itemsize > max_bytes:
        raise invalid(f"The shape {list(shape)} is more than --max_tensor_bytes allows.")
    return spec.dtype


def shaped(values: Tensor, shape: Sequence[int]) -> Tensor:
    if values.size != math.prod(shape):
        raise invalid(f"It has {values.size} values, which is not the shape {list(shape)}.")
    return values.reshape(shape)


def from_raw(data: Buffer, dtype: np.dtype[Any], shape: Sequence[int]) -> Tensor:
    """The array may be a view of `data`."""
    if dtype == STRING:
        return _strings(bytes(data), math.prod(shape)).reshape(shape)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise invalid(f"It has {len(data)} bytes, which is not the shape {list(shape)}.")
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _strings(data: bytes, count: int) -> Tensor:
    """Each has its length before it."""
    values, at = [], 0
    for _ in range(count):
        if at + 4 > len(data):
            break
        start = at + 4
        at = start + _LENGTH.unpack_from(data, at)[0]
        values.append(data[start:at])
    if (len(values), at) != (count, len(data)):
        raise invalid(f"Its bytes are not {count} strings, each after its length in 4 bytes.")
    return np.fromiter(values, STRING, count)


def to_raw(tensor: Tensor) -> Buffer:
    if tensor.dtype != STRING:
        return tensor.ravel().view("B").data
    values = tensor.ravel().tolist()
    return b"".join(
        chain.from_iterable(zip(map(_LENGTH.pack, map(len, values)), values, strict=True))
    )
