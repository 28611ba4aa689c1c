"""Parses a REST body. The large arrays of numbers in one never become Python objects."""

import json
import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import orjson
import simdjson

from serving.core.tensors import MAX_RANK, Tensor
from serving.errors import invalid
from serving.protocol import json_arrays
from serving.protocol.wire import Buffer

_LARGE_BODY, HUGE_BODY = 2048, 4 << 20
_BYTES_PER_VALUE = 100  # While it is a Python object.
_BOM = b"\xef\xbb\xbf"
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_NON_FINITE = re.compile(_STRING + rb"|(NaN|Inf(?:inity)?)", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
# Below this many bytes for each JSON object, building Python lists is faster.
BYTES_PER_BLOCK = 2048
_WIDE = {"f": ("d", np.dtype("f8")), "i": ("i", np.dtype("i8")), "u": ("u", np.dtype("u8"))}
# The start of a body whose first member is an array of numbers.
_OPENING = re.compile(rb'\s*\{\s*"(\w+)"\s*:\s*(\[{1,8})(?=\s*[-\d])')


@dataclass(slots=True)
class Block:
    """A rectangular array of numbers, still in the parser."""

    node: Any
    shape: tuple[int, ...]

    def numbers(self, kind: str) -> Tensor | None:
        """As float64, int64 or uint64 for the kinds f, i and u; None if a value is not one."""
        code, dtype = _WIDE[kind]
        try:
            values = np.frombuffer(self.node.as_buffer(of_type=code), dtype)
            return values.reshape(self.shape)  # May fail: a skeleton cannot tell [] from [1].
        except (TypeError, ValueError, RuntimeError):
            return None


def parse_tensors(body: Buffer, max_bytes: int) -> dict[str, Any]:
    """Like `parse`, with a Block or a Span for each large array of numbers."""
    if len(body) > HUGE_BODY:
        text = _as_bytes(body)
        _check_count(text.count(b'"') // 2 + text.count(b"{"), max_bytes)
        return json_arrays.parse_with_spans(text, partial(parse, max_bytes=max_bytes))
    return (len(body) > _LARGE_BODY and parse_large(body)) or parse(body, max_bytes)


def _check_count(values: int, max_bytes: int) -> None:
    if values * _BYTES_PER_VALUE > max_bytes:
        raise invalid(
            f"The body has over {max_bytes // _BYTES_PER_VALUE} JSON values outside long lists of "
            "numbers (--max_tensor_bytes). Send each input as one list, or use gRPC."
        )


def parse(body: Buffer, max_bytes: int = 1 << 30) -> dict[str, Any]:
    """JSON, with an optional BOM and with bare NaN, Inf and Infinity."""
    if len(body) > HUGE_BODY:
        _check_count(sum(map(_as_bytes(body).count, (b",", b"[", b"{"))), max_bytes)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        document = _parse_extended(bytes(body).removeprefix(_BOM))
    if type(document) is not dict:
        raise invalid("The body must be a JSON object.")
    return document


def _parse_extended(body: bytes) -> Any:
    try:
        # The standard library alone would take 1e400, half a surrogate pair and any depth.
        finite = _NON_FINITE.sub(_blank, body)
        document = orjson.loads(finite)
        if finite == body:
            return document
        return json.loads(_NON_FINITE.sub(_spell_out, body))
    except (ValueError, RecursionError) as error:
        raise invalid(f"JSON Parse error: {error}") from error


def _blank(match: re.Match[bytes]) -> bytes:
    return b"0".ljust(len(match[1])) if match[1] else match[0]


def _spell_out(match: re.Match[bytes]) -> bytes:
    return b"Infinity" if match[1] == b"Inf" else match[0]


class _Unsuited(Exception):
    pass


def parse_large(body: Buffer) -> dict[str, Any] | None:
    """Like `parse`, with a Block for each array of numbers; None where that gains nothing.

    The parser flattens ragged arrays without a word. So each Block's shape is read from its first
    elements, and the brackets and commas that those shapes imply are compared with the body's.
    """
    try:
        root, text = simdjson.Parser().parse(body), _as_bytes(body)
        if not isinstance(root, simdjson.Object):
            return None
        if row := _one_row(root, text):
            return row
        document, implied = _Lifter(len(body)).lift(root, 0)
    except (_Unsuited, KeyError, ValueError, RuntimeError):
        return None
    return dict(document) if implied == text.translate(None, _NOT_STRUCTURE) else None


def _one_row(root: Any, text: bytes) -> dict[str, Any] | None:
    """The commonest body, such as {"instances": [[1, 2]]}, shows by its ends that it is whole."""
    opening = _OPENING.match(text)
    if not opening or text.rfind(b"[") >= opening.end() or text.rfind(b'"') >= opening.end():
        return None
    key, rank, close = opening[1].decode(), len(opening[2]), text.find(b"]")
    if not text.startswith(b"]" * rank, close):
        return None
    return {key: Block(root[key], (1,) * (rank - 1) + (-1,))}


def _as_bytes(body: Buffer) -> bytes:
    """Without a copy, where it is a view of the whole."""
    whole = body.obj if isinstance(body, memoryview) else body
    return whole if type(whole) is bytes and len(whole) == len(body) else bytes(body)


class _Lifter:
    def __init__(self, size: int) -> None:
        self.size = size
        self.nodes_left = 8 + 4 * size // BYTES_PER_BLOCK

    def lift(self, node: Any, depth: int) -> tuple[Any, bytes]:
        """The node's value and skeleton."""
        self.nodes_left -= 1
        if self.nodes_left < 0 or depth > 4:
            raise _Unsuited
        if isinstance(node, simdjson.Object):
            # Each look-up by key is a linear search, and reads the key only up to a NUL.
            if len(node) > 256 or "\0" in "".join(node):
                raise _Unsuited
            items = {key: self.lift(node[key], depth + 1) for key in node}
            skeleton = b",".join([b'""' + part for _, part in items.values()])
            return {key: value for key, (value, _) in items.items()}, b"{%b}" % skeleton
        if isinstance(node, simdjson.Array):
            return self._block(node) or self._list(node, depth)
        if isinstance(node, str) and len(node) > self.size // 8:
            raise _Unsuited
        return node, b'""' if isinstance(node, str) else b""

    def _list(self, node: Any, depth: int) -> tuple[Any, bytes]:
        if len(node) > self.nodes_left:
            raise _Unsuited
        items = [self.lift(item, depth + 1) for item in node]
        return [value for value, _ in items], b"[%b]" % b",".join([part for _, part in items])

    def _block(self, node: Any) -> tuple[Block, bytes] | None:
        shape, first = [], node
        while isinstance(first, simdjson.Array) and len(first):
            shape.append(len(first))
            first = first[0]
        if type(first) not in (int, float):
            return None
        self.size -= math.prod(shape)
        if len(shape) >= MAX_RANK or self.size < 0:
            raise _Unsuited
        skeleton = b""
        for size in reversed(shape):
            skeleton = b"[%b%b]" % ((skeleton + b",") * (size - 1), skeleton)
            if len(skeleton) > 4 * (self.size + math.prod(shape)):
                raise _Unsuited
        return Block(node, tuple(shape)), skeleton
