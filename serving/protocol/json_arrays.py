"""Parses the large arrays in a huge JSON body piece by piece, straight into tensors.

Parsed whole, each value would take about 50 bytes for a while, even if it is written as `0,`.
"""

import math
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from serving.core.tensors import MAX_RANK
from serving.errors import invalid

PIECE_BYTES = 256 << 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
# Passes over strings and short arrays, up to the start of a long run with no string or object.
_UP_TO_AN_ARRAY = re.compile(
    rb'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[]++|\[[^"{}]{0,65536}+(?![^"{}]))*+', re.DOTALL
)
_OPENING = re.compile(rb"[\[\s]*")


@dataclass(slots=True)
class Span:
    """An array with no string or object in it, still as text."""

    text: bytes
    start: int
    end: int

    def shape(self) -> tuple[int, ...]:
        """Read from its first elements, and then checked against all its brackets and commas."""
        skeleton = b"".join(piece.translate(None, _NOT_STRUCTURE) for piece in self._cut())
        opening = _OPENING.match(self.text, self.start)
        rank = opening[0].count(b"[") if opening else 0
        if rank > MAX_RANK:
            raise invalid(f"Lists are nested more than {MAX_RANK} deep.")
        shape, inner = list[int](), b""
        for depth in range(1, rank + 1):
            length = skeleton.find(b"]" * depth) + depth - (rank - depth)
            shape.insert(0, size := max((length - 1) // (len(inner) + 1), 1))
            inner = b"[%b%b]" % ((inner + b",") * (size - 1), inner)
        if inner != skeleton:
            raise invalid("Lists must be rectangular, but their shapes differ.")
        return tuple(shape)

    def _cut(self) -> Iterator[bytes]:
        """Pieces that end before a comma."""
        at = self.start
        while at < self.end:
            comma = self.text.find(b",", at + PIECE_BYTES, self.end)
            yield self.text[at : (at := self.end if comma < 0 else comma)]

    def pieces(self) -> Iterator[tuple[bytes, int]]:
        """Each as a whole JSON array, with the number of values that it must hold."""
        depth = 0
        for piece in self._cut():
            opened, piece = depth, piece.removeprefix(b",")
            depth += piece.count(b"[") - piece.count(b"]")
            yield b"[" * opened + piece + b"]" * depth, piece.count(b",") + 1


def parse_with_spans(text: bytes, parse: Callable[[bytes], dict[str, Any]]) -> dict[str, Any]:
    """Like `parse`, with a Span in place of each long array."""
    spans: dict[str, Span] = {}
    rest, at, nonce = [], 0, secrets.token_hex(16)
    while (found := _UP_TO_AN_ARRAY.match(text, at)) and (start := found.end()) < len(text):
        stop = _run_end(text, start)
        end = text.rfind(b"]", start, stop) + 1
        rest.append(text[at:start])
        if end and text.count(b"[", start, end) == text.count(b"]", start, end):
            spans[key := f"{nonce}{len(spans)}"] = Span(text, start, end)
            rest.append(b'"%b"%b' % (key.encode(), text[end:stop]))
        else:
            rest.append(text[start:stop])
        at = stop
    document = parse(b"".join([*rest, text[at:]]) if spans else text)
    todo: list[Any] = [document]
    while todo and spans:
        holder = todo.pop()
        for place, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) is str and value in spans:
                holder[place] = spans.pop(value)
            elif type(value) in (dict, list):
                todo.append(value)
    if spans:
        raise invalid("JSON Parse error: a long array is a key, or the value of a repeated one.")
    return document


def _run_end(text: bytes, at: int) -> int:
    """The next quote or brace. In steps, so that one which is far away is not sought each time."""
    while at < len(text):
        found = [text.find(mark, at, at + PIECE_BYTES) for mark in (b'"', b"{", b"}")]
        if (first := min((each for each in found if each >= 0), default=math.inf)) < math.inf:
            return int(first)
        at += PIECE_BYTES
    return len(text)
