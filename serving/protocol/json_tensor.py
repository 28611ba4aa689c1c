"""Parsed JSON values to arrays, and arrays to JSON."""

import binascii
import math
import warnings
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import simdjson

from serving.core.tensors import MAX_RANK, STRING, Tensor, is_float
from serving.errors import invalid
from serving.protocol.json_arrays import Span
from serving.protocol.json_document import Block, parse

_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_LETTER_N = ord("n")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FROM_B64 = partial(binascii.a2b_base64, strict_mode=True)
_FLOAT64 = np.dtype(np.float64)
_WIDE_FLOATS = (np.dtype(np.float32), _FLOAT64)
_NUMBERS, _INTEGERS, _BOOLEANS, _LISTS = {float, int}, {int}, {bool}, {list}
_WORDS = {
    int: "an integer",
    float: "a number with a fraction or exponent, or beyond 64 bits",
    bool: "a boolean",
    str: "a string",
    dict: "an object",
    type(None): "null",
}
# A cast that overflows gives infinity, as in TensorFlow Serving. NumPy would also warn.
warnings.filterwarnings("ignore", "overflow encountered in cast")


def is_b64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_bytes(value: Any) -> bytes:
    if type(value) is str:
        return value.encode()
    if not is_b64(value):
        raise invalid('Expected a string or {"b64": "..."}.')
    text = value["b64"].encode()
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        text = text.translate(_URL_SAFE, b" \t\r\n\f\v").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error as error:
        raise invalid(f"Unable to base64 decode: {error}.") from error


def decode(value: Any, dtype: np.dtype[Any]) -> Tensor:
    if type(value) is Block:
        return _decode_block(value, dtype)
    if type(value) is Span:
        return _decode_span(value, dtype)
    if type(value) is list and dtype in _WIDE_FLOATS and _NUMBERS.issuperset(map(type, value)):
        return np.array(value, dtype)
    shape: list[int] = []
    if type(value) is list:
        shape.append(len(value))
    else:
        value = [value]
    # One level at a time, so that every loop over the values is C's.
    while (types := set(map(type, value))) == _LISTS:
        sizes = set(map(len, value))
        if len(sizes) > 1:
            raise invalid(f"Lists must be rectangular, but lengths {sorted(sizes)[:5]} are mixed.")
        if len(shape) == MAX_RANK:
            raise invalid(f"Lists are nested more than {MAX_RANK} deep.")
        shape.append(sizes.pop())
        value = value[0] if len(value) == 1 else list(chain.from_iterable(value))
    if Block in types or Span in types:
        parts = [decode(item, dtype) for item in value]
        if len({part.shape for part in parts}) > 1 or len(shape) + parts[0].ndim > MAX_RANK:
            raise invalid("Lists must be rectangular, but their shapes differ.")
        return np.stack(parts).reshape(*shape, *parts[0].shape)
    if list in types:
        raise invalid("Lists must be rectangular, but lists and values are mixed.")
    flat = _leaves(value, types, dtype)
    return flat if len(shape) == 1 else flat.reshape(shape)


def _leaves(values: list[Any], types: set[type], dtype: np.dtype[Any]) -> Tensor:
    kind = dtype.kind
    if kind == "O":
        if types == {dict} and set(map(len, values)) == {1}:
            with suppress(KeyError, TypeError, ValueError):
                return np.fromiter(
                    map(_FROM_B64, map(itemgetter("b64"), values)), STRING, len(values)
                )
        convert = str.encode if types == {str} else to_bytes
        return np.fromiter(map(convert, values), STRING, len(values))
    allowed = _BOOLEANS if kind == "b" else _INTEGERS if kind in "iu" else _NUMBERS
    if not types <= allowed:
        raise invalid(f"Expected {dtype}, but found {_WORDS[next(iter(types - allowed))]}.")
    try:
        if allowed is _NUMBERS:
            return np.array(values, _FLOAT64).astype(dtype, copy=False)
        return np.array(values, dtype)
    except OverflowError as error:
        raise invalid(f"A value is out of range for {dtype}.") from error


def _narrowed(block: Block, dtype: np.dtype[Any]) -> Tensor | None:
    """None if a value does not fit the dtype."""
    kind = "f" if is_float(dtype) else dtype.kind
    if kind in "fiu" and (wide := block.numbers(kind)) is not None:
        narrow = wide.astype(dtype, copy=False)
        if kind == "f" or narrow is wide or (narrow == wide).all():
            return narrow
    return None


def _decode_block(block: Block, dtype: np.dtype[Any]) -> Tensor:
    values = _narrowed(block, dtype)
    return decode(block.node.as_list(), dtype) if values is None else values  # Names what is wrong.


def _decode_span(span: Span, dtype: np.dtype[Any]) -> Tensor:
    shape, at, parser = span.shape(), 0, simdjson.Parser()
    flat = np.empty(math.prod(shape), dtype)
    for text, count in span.pieces():
        values = _decode_piece(text, dtype, parser)
        if len(values) != count:
            raise invalid("Lists must be rectangular, and one this long cannot hold empty ones.")
        flat[at : (at := at + count)] = values
    return flat.reshape(shape)


def _decode_piece(text: bytes, dtype: np.dtype[Any], parser: Any) -> Tensor:
    """All the values in an array, which may be ragged."""
    with suppress(ValueError, RuntimeError):
        if (values := _narrowed(Block(parser.parse(text), (-1,)), dtype)) is not None:
            return values
    leaves = parse(b'{"":%b}' % text)[""]
    while list in (types := set(map(type, leaves))):
        leaves = [leaf for each in leaves for leaf in (each if type(each) is list else (each,))]
    return _leaves(leaves, types, dtype)


def encode(tensor: Tensor, name: str) -> bytes:
    dtype = tensor.dtype
    if dtype not in _WIDE_FLOATS:
        if dtype.kind == "O":
            return _encode_strings(tensor, name.endswith("_bytes"))
        if is_float(dtype):
            tensor = tensor.astype(np.float32)
        elif dtype.kind not in "iub":
            raise invalid(f"The output {name!r} has the type {dtype}, which JSON cannot hold.")
    if not tensor.ndim:
        return encode(tensor.reshape(1), name)[1:-1]
    text = orjson.dumps(np.ascontiguousarray(tensor), None, _NUMPY)
    if _LETTER_N not in text:
        return text
    # orjson writes null for each value that is not finite.
    odd = tensor[~np.isfinite(tensor)]
    words = np.where(np.isnan(odd), b"NaN", np.where(odd > 0, b"Infinity", b"-Infinity"))
    return text.replace(b"null", b"%b") % tuple(words.tolist())


def encode_rows(tensor: Tensor, name: str) -> list[bytes]:
    if tensor.size and tensor.dtype.kind != "O":
        end, start = b"]" * (tensor.ndim - 1), b"[" * (tensor.ndim - 1)
        return (
            encode(tensor, name)[1:-1]
            .replace(b"%b,%b" % (end, start), b"%b\n%b" % (end, start))
            .split(b"\n")
        )
    if tensor.size and (texts := _as_text(tensor, name.endswith("_bytes"))) is not None:
        return list(map(orjson.dumps, texts.tolist()))
    return [encode(tensor[row, ...], name) for row in range(len(tensor))]


def _b64(value: bytes) -> dict[str, str]:
    return {"b64": binascii.b2a_base64(value, newline=False).decode()}


def text_or_b64(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _b64(value)


def _as_text(tensor: Tensor, binary: bool) -> Tensor | None:
    with suppress(UnicodeDecodeError):
        if not binary:
            return np.fromiter(map(bytes.decode, tensor.flat), object, tensor.size).reshape(
                tensor.shape
            )
    return None


def _encode_strings(tensor: Tensor, binary: bool) -> bytes:
    if (texts := _as_text(tensor, binary)) is not None:
        return orjson.dumps(texts.tolist())
    return orjson.dumps(tensor.tolist(), default=_b64 if binary else text_or_b64)
