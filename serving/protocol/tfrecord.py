"""Uncompressed TFRecord files, as warmup files and request logs use them."""

import struct
from collections.abc import Iterator

import google_crc32c

from serving.errors import Code, ServingError


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode(record: bytes) -> bytes:
    size = struct.pack("<Q", len(record))
    return size + _checksum(size) + record + _checksum(record)


def decode(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        end = at + 16 + int.from_bytes(data[at : at + 8], "little")
        record = data[at + 12 : end - 4]
        if encode(record) != data[at:end]:
            message = f"The record at byte {at} is corrupt, cut short or compressed."
            raise ServingError(Code.DATA_LOSS, message)
        yield record
        at = end
