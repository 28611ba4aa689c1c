"""TensorProto to array and back."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from serving.core.tensors import BFLOAT16, MAX_RANK, STRING, Tensor
from serving.errors import Code, ServingError, invalid
from serving.protocol import protos, wire
from serving.protocol.signature import NUMPY_TYPES, PROTO_TYPES, type_name

FIELDS: dict[np.dtype[Any], str] = {
    **{np.dtype(name): "int_val" for name in ("int8", "int16", "int32", "uint8", "uint16")},
    **{np.dtype(name): f"{name}_val" for name in ("int64", "uint32", "uint64", "bool")},
    np.dtype("float16"): "half_val",
    BFLOAT16: "half_val",
    np.dtype("float32"): "float_val",
    np.dtype("float64"): "double_val",
    np.dtype("complex64"): "scomplex_val",
    np.dtype("complex128"): "dcomplex_val",
    STRING: "string_val",
}
# Packed, these fields are the array's own bytes.
_RAW_FIELDS = {"float_val": 5, "double_val": 6, "scomplex_val": 9, "bool_val": 11}
_RAW_FIELDS["dcomplex_val"] = 12
CONTENT_FIELD = 4
# What TensorFlow allocates for a string beyond its text.
_STRING_BYTES = 32
_MANY_INTEGERS = 1000  # Above this, NumPy packs them sooner than protobuf.


def decode(proto: Any, max_bytes: int, content: wire.Buffer | None = None) -> Tensor:
    """`content` stands in for `proto.tensor_content`. The array may be a view of it."""
    dtype = NUMPY_TYPES.get(proto.dtype)
    if dtype is None:
        raise invalid(f"{type_name(proto.dtype)} is not a supported dtype.")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if len(shape) > MAX_RANK:
        raise invalid(f"The rank is {len(shape)}; the limit is {MAX_RANK}.")
    count = math.prod(shape)
    if shape and min(shape) < 0:
        raise invalid(f"The shape {shape} has a negative size.")
    content = content or proto.tensor_content
    if content and dtype is not STRING:
        if len(content) != count * dtype.itemsize:
            raise invalid(f"tensor_content has {len(content)} bytes, which is not shape {shape}.")
        if dtype.kind == "b":
            return np.frombuffer(content, np.uint8).astype(bool).reshape(shape)
        return np.frombuffer(content, dtype).reshape(shape)
    # An empty tensor counts by its other sizes: an op that reduces the empty axis allocates them.
    extent = count or math.prod(filter(None, shape))
    if extent * (_STRING_BYTES if dtype is STRING else dtype.itemsize) > max_bytes:
        raise _too_large(shape)
    values = _strings(bytes(content), count) if content else typed_values(proto, dtype)
    if len(values) > count:
        raise invalid(f"{len(values)} values do not fit the shape {shape}.")
    if len(values) < count:
        last = values[-1] if len(values) else b"" if dtype is STRING else 0
        if isinstance(last, bytes) and len(last) * count > max_bytes:
            raise _too_large(shape)
        filled = np.empty(count, dtype)
        filled.fill(last)
        filled[: len(values)] = values
        values = filled
    return values.reshape(shape)


def _too_large(shape: list[int]) -> ServingError:
    return invalid(f"The shape {shape} expands to more than --max_tensor_bytes allows.")


def _strings(content: bytes, count: int) -> Tensor:
    """All the lengths, then all the text."""
    sizes, at = [], 0
    for _ in range(count):
        size, at = wire.read_varint(content, at)
        sizes.append(size)
    if at + sum(sizes) != len(content):
        raise invalid("The string lengths in tensor_content do not add up to its size.")
    values = np.empty(count, STRING)
    for index, size in enumerate(sizes):
        values[index] = content[at : at + size]
        at += size
    return values


def typed_values(proto: Any, dtype: np.dtype[Any]) -> Tensor:
    name = FIELDS[dtype]
    for descriptor, _ in proto.ListFields():
        if descriptor.name.endswith("_val") and descriptor.name != name:
            raise invalid(f"{type_name(proto.dtype)} values go in {name}, not {descriptor.name}.")
    field = getattr(proto, name)
    if dtype is STRING:
        return np.fromiter(field, STRING, len(field))
    # Left to guess, NumPy takes large unsigned integers for floats.
    values = np.asarray(field, np.uint64 if name == "uint64_val" else None)
    if dtype.kind == "c":
        if len(values) % 2:
            raise invalid(f"{name} holds pairs, but its length is odd.")
        return values.astype(np.finfo(dtype).dtype).view(dtype)
    if name in ("int_val", "half_val"):
        stored = np.dtype(np.uint16) if name == "half_val" else dtype
        narrow = values.astype(stored)
        if (narrow != values).any():
            raise invalid(f"A value in {name} is out of range for {type_name(proto.dtype)}.")
        return narrow.view(dtype)
    return values.astype(dtype, copy=False)


@lru_cache(4096)
def head(dtype: np.dtype[Any], shape: tuple[int, ...], as_content: bool) -> tuple[bytes, int]:
    """The message up to its values, and their size if they are the array's own bytes."""
    if dtype not in PROTO_TYPES:
        raise ServingError(Code.UNIMPLEMENTED, f"An output of type {dtype} cannot be sent.")
    proto = protos.TensorProto(dtype=PROTO_TYPES[dtype])
    proto.tensor_shape.SetInParent()
    for size in shape:
        proto.tensor_shape.dim.add(size=size)
    number = CONTENT_FIELD if as_content and dtype != STRING else _RAW_FIELDS.get(FIELDS[dtype])
    size = math.prod(shape) * dtype.itemsize
    if number and size:
        return proto.SerializeToString() + wire.field_head(number, size), size
    return proto.SerializeToString(), 0


def encode(tensor: Tensor, as_content: bool = False) -> bytes:
    start, raw_size = head(tensor.dtype, tensor.shape, as_content)
    if raw_size:
        return start + tensor.tobytes()
    name = FIELDS[tensor.dtype]
    flat = (tensor.view(np.uint16) if name == "half_val" else tensor).ravel()
    if name != "string_val" and len(flat) > _MANY_INTEGERS:
        number = protos.TensorProto.DESCRIPTOR.fields_by_name[name].number
        return start + wire.field(number, wire.varints(flat))
    values = flat.tolist()
    if as_content and name == "string_val":
        content = b"".join([*map(wire.varint, map(len, values)), *values])
        return start + wire.field(CONTENT_FIELD, content)
    return start + bytes(protos.TensorProto(**{name: values}).SerializeToString())
