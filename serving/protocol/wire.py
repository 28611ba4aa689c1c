"""The two protobuf wire forms that let a large tensor pass without being copied."""

from serving.errors import invalid

Buffer = bytes | memoryview


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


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


def split_fields(data: memoryview, most: int) -> list[tuple[int, memoryview, memoryview]] | None:
    """(number, content, whole field) for each field; None for what a full parser should read."""
    fields: list[tuple[int, memoryview, memoryview]] = []
    at = 0
    while at < len(data):
        tag, start = read_varint(data, at)
        if tag & 7 not in (0, 2) or len(fields) == most:
            return None
        size, start = read_varint(data, start)
        end = start + size if tag & 7 else start
        if end > len(data):
            return None
        fields.append((tag >> 3 if tag & 7 else 0, data[start:end], data[at:end]))
        at = end
    return fields
