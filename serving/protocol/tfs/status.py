"""Replies about a model: its versions' states and its signatures."""

from collections.abc import Iterable
from typing import Any

import orjson
from google.protobuf import json_format

from serving.core.routes import VersionStatus
from serving.protocol import protos


def status_reply(statuses: Iterable[VersionStatus]) -> Any:
    reply = protos.GetModelStatusResponse()
    for each in statuses:
        entry = reply.model_version_status.add(version=each.version, state=each.state)
        entry.status.SetInParent()
        entry.status.error_code, entry.status.error_message = int(each.code), each.message
    return reply


def metadata_reply(name: str, version: int, signature_defs: bytes) -> Any:
    reply = protos.GetModelMetadataResponse(model_spec=model_spec(name, version))
    packed = reply.metadata["signature_def"]
    packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
    packed.value = signature_defs
    return reply


def model_spec(name: str, version: int, signature: str = "") -> dict[str, Any]:
    return {"name": name, "version": {"value": version}, "signature_name": signature}


def to_json(reply: Any) -> bytes:
    document = json_format.MessageToDict(
        reply,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
        descriptor_pool=protos.POOL,
    )
    for packed in document.get("metadata", {}).values():
        del packed["@type"]
    return orjson.dumps(_as_cpp_prints(document))


def _as_cpp_prints(value: Any) -> Any:
    """Protobuf's C++ library writes a whole float as `2`, and Python's as `2.0`."""
    if isinstance(value, dict):
        return {key: _as_cpp_prints(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_cpp_prints(each) for each in value]
    whole = isinstance(value, float) and abs(value) < 1e6 and repr(value) == f"{int(value)}.0"
    return int(value) if whole else value
