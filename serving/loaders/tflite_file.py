"""Reads a model.tflite's ops and signatures, without TensorFlow."""

from collections.abc import Iterator
from typing import Any

import flatbuffers
from flatbuffers import flexbuffers, number_types

from serving.errors import unusable
from serving.protocol import protos

TFLITE_FILE = "model.tflite"
_PURE_CUSTOM_OPS = (b"TFLite_Detection_PostProcess", b"ParseExample", b"ParseExampleV2")
# Where the fields of a Model are, in TFLite's schema.
_OPERATOR_CODES, _BUFFERS, _METADATA = 6, 12, 16


def _tables(content: bytes, field: int) -> Iterator[Any]:
    if content[4:8] != b"TFL3":
        raise unusable(f"{TFLITE_FILE} is not a TFLite model.")
    model = flatbuffers.Table(content, int.from_bytes(content[:4], "little"))
    listed = model.Offset(field)
    for index in range(model.VectorLen(listed) if listed else 0):
        yield flatbuffers.Table(content, model.Indirect(model.Vector(listed) + 4 * index))


def _text(table: Any, field: int) -> bytes:
    return bytes(table.String(table.Pos + table.Offset(field))) if table.Offset(field) else b""


def op_codes(content: bytes) -> set[int]:
    """An op's code is in its field 3, or in field 0 in older files."""
    return {
        max(op.GetSlot(4, 0, number_types.Int8Flags), op.GetSlot(10, 0, number_types.Int32Flags))
        for op in _tables(content, _OPERATOR_CODES)
        if _text(op, 6) not in _PURE_CUSTOM_OPS
    }


def signature_defs(content: bytes) -> dict[str, Any]:
    """Those that TensorFlow Serving's tools keep in the file's metadata."""
    for entry in _tables(content, _METADATA):
        if _text(entry, 4) == b"signature_defs_metadata":
            buffer = list(_tables(content, _BUFFERS))[entry.GetSlot(6, 0, number_types.Uint32Flags)]
            found = flexbuffers.GetRoot(_text(buffer, 4)).AsMap
            pairs = zip(found.Keys.Value, found.Values, strict=True)
            return {
                name: protos.parse(protos.SignatureDef, each.AsStringBytes) for name, each in pairs
            }
    return {}
