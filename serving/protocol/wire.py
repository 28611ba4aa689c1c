"""As much of protobuf's wire format as lets a large tensor pass without being copied."""

from typing import Any, NamedTuple

import numpy as np

from serving.errors import invalid

Buffer = bytes | memoryview


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def varints(values: np.ndarray[Any, Any]) -> bytes:
    """A flat array of integers, not empty, as a packed field holds it."""
    left = values.astype(np.uint64)
    width = (int(left.max()).bit_length() + 6) // 7 or 1
    groups, used = np.empty((len(left), width), np.uint8), np.ones((len(left), width + 1), bool)
    for place in range(width):
        groups[:, place] = left.astype(np.uint8) & 0x7F
        left >>= 7
        used[:, place + 1] = left > 0
    return bytes((groups | used[:, 1:].view(np.uint8) << 7)[used[:, :-1]].data)


def read_varint(data: Buffer, at: int) -> tuple[int, int]:
    """The value at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise invalid("The message ends in the middle of a number.")


def field_head(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a length-delimited field."""
    return varint(number << 3 | 2) + varint(size)


def field(number: int, content: Buffer) -> bytes:
    return field_head(number, len(content)) + content


class Span(NamedTuple):
    number: int  # 0 for a field that holds a number.
    head: int
    start: int
    end: int


def split_fields(data: Buffer, at: int, stop: int, most: int) -> list[Span]:
    """The fields in `data[at:stop]`; none for what only a full parser should read."""
    fields: list[Span] = []
    while at < stop:
        tag, start = read_varint(data, at)
        if tag & 7 not in (0, 2) or len(fields) == most:
            return []
        size, start = read_varint(data, start)
        end = start + size if tag & 7 else start
        if end > stop:
            return []
        fields.append(Span(tag >> 3 if tag & 7 else 0, at, start, end))
        at = end
    return fields
