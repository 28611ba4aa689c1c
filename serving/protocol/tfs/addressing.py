"""Which model a request is for: REST URLs and gRPC model specs."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from serving.core.calls import LARGE_BODY
from serving.core.routes import ModelSpec
from serving.errors import invalid
from serving.protocol import protos, wire
from serving.protocol.tfs import outlines

_URL = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/([0-9]+)|/labels/([^/:]+))?"
    r"(?::(predict|classify|regress)|/(metadata))?/?",
    re.IGNORECASE | re.ASCII,
)
_MAX_TASKS = 1000


def parse_url(http_method: str, raw_path: bytes) -> tuple[ModelSpec, str]:
    """The model, and one of predict, classify, regress, metadata and status."""
    path = raw_path.decode(errors="replace")
    match = _URL.fullmatch(path)
    if not match or http_method != ("POST" if match[4] else "GET"):
        raise invalid(
            f"Malformed request: {http_method} {path[:200]}. Use GET /v1/models/NAME, "
            "GET /v1/models/NAME/metadata or POST /v1/models/NAME:predict."
        )
    name, digits, label, verb, metadata = match.groups()
    version = None
    if digits:
        digits = digits.lstrip("0") or "0"
        if len(digits) > 19 or (version := int(digits)) >= 2**63:
            raise invalid("The version does not fit in an int64.")
    spec = ModelSpec(unquote(name), version, label and unquote(label))
    return spec, (verb or metadata or "status").lower()


def from_proto(spec: Any) -> ModelSpec:
    match spec.WhichOneof("version_choice"):
        case "version":
            return ModelSpec(spec.name, spec.version.value)
        case "version_label":
            return ModelSpec(spec.name, None, spec.version_label)
    return ModelSpec(spec.name)


def of_request(body: bytes | memoryview) -> ModelSpec:
    """Read the model spec of an inference RPC, and none of its tensors."""
    # The parser would copy the tensors.
    if len(body) > LARGE_BODY and (fields := wire.split_fields(body, 0, len(body), 64)):
        return _of_bytes(b"".join([body[f.start : f.end] for f in fields if f.number == 1]))
    return _of_bytes(b"".join(protos.parse(outlines.FirstField, body).parts))


@lru_cache(1024)
def _of_bytes(serialized: bytes) -> ModelSpec:
    if len(serialized) > 8192:
        raise invalid("The model_spec is too long.")
    return _named(protos.parse(protos.ModelSpec, serialized))


def of_tasks(message: bytes | memoryview) -> ModelSpec:
    """The same for a MultiInference."""
    serialized = protos.parse(outlines.FirstField, message).parts
    if not 0 < len(serialized) <= _MAX_TASKS:
        raise invalid(f"MultiInference needs from 1 to {_MAX_TASKS} tasks.")
    alone = b"".join([wire.field(1, task) for task in serialized])
    tasks = protos.parse(protos.MultiInferenceRequest, alone).tasks
    spec = _named(tasks[0].model_spec)
    if {from_proto(task.model_spec) for task in tasks} - {spec, ModelSpec(spec.name)}:
        raise invalid("All tasks of a MultiInference must name the same model and version.")
    return spec


def _named(spec: Any) -> ModelSpec:
    if not spec.name:
        raise invalid("Missing ModelSpec: model_spec.name is empty.")
    return from_proto(spec)
