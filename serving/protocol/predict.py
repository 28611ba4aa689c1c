"""Predict over REST and gRPC: bytes to a Predict, and outputs to bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from serving.errors import Code, ServingError, invalid
from serving.protocol import json_document, json_tensor, protos, tensor_proto, wire
from serving.protocol.json_document import Block
from serving.protocol.signature import (
    DEFAULT_SIGNATURE,
    NUMPY_TYPES,
    PROTO_TYPES,
    Signature,
    Tensors,
    type_name,
)

Signatures = Mapping[str, Signature]
_LARGE_JSON = 4096
_LARGE_PROTO = 128 << 10


@dataclass(slots=True)
class Predict:
    signature: str
    inputs: Tensors
    output_filter: tuple[str, ...] = ()
    by_row: bool = False


def find_signature(signatures: Signatures, name: str, code: Code) -> Signature:
    if name not in signatures:
        message = f'Serving signature name: "{name[:200]}" not found in signature def.'
        raise ServingError(code, f"{message} This version has {sorted(signatures)}.")
    return signatures[name]


def signature_name(document: dict[str, Any]) -> str:
    name = document.get("signature_name", "")
    if type(name) is not str:
        raise invalid('"signature_name" must be a string.')
    return name or DEFAULT_SIGNATURE


def _check_names(sent: Collection[str], signature: Signature) -> None:
    missing = signature.inputs.keys() - signature.defaults.keys() - set(sent)
    unknown = sorted(set(sent) - signature.inputs.keys())[:10]
    if missing or unknown:
        problem = f"Missing: {sorted(missing)}" if missing else f"Unknown: {unknown}"
        raise invalid(f"The signature's inputs are {sorted(signature.inputs)}. {problem}.")


def decode_rest(body: wire.Buffer, signatures: Signatures) -> Predict:
    large = len(body) > _LARGE_JSON and json_document.parse_large(body)
    document = large or json_document.parse(body)
    name = signature_name(document)
    signature = find_signature(signatures, name, Code.INVALID_ARGUMENT)
    by_row = "instances" in document
    if by_row == ("inputs" in document):
        raise invalid('Send exactly one of "instances" and "inputs".')
    if by_row:
        columns = _rows_to_columns(document["instances"], signature)
    else:
        columns = _columns(document["inputs"], signature)
    inputs = {}
    for key, value in columns.items():
        dtype = signature.inputs[key].dtype
        if dtype is None or dtype.kind == "c":
            code = Code.INVALID_ARGUMENT if by_row else Code.UNIMPLEMENTED
            raise ServingError(code, f"JSON cannot hold the type of the input {key!r}.")
        try:
            inputs[key] = json_tensor.decode(value, dtype)
        except ServingError as error:
            raise invalid(f"Input {key!r}: {error}") from error
    return Predict(name, inputs, (), by_row)


def _is_named(value: Any, signature: Signature) -> bool:
    return type(value) is dict and ("b64" in signature.inputs or not json_tensor.is_b64(value))


def _bare(value: Any, signature: Signature) -> dict[str, Any]:
    names: Collection[str] = signature.inputs
    if len(names) != 1:
        names = signature.inputs.keys() - signature.defaults.keys()
        if len(names) != 1:
            raise invalid(f"Name each input. The signature has {sorted(signature.inputs)}.")
    (name,) = names
    return {name: value}


def _rows_to_columns(rows: Any, signature: Signature) -> dict[str, Any]:
    if type(rows) is Block:
        return _bare(rows, signature)
    if type(rows) is not list or not rows:
        raise invalid('"instances" must be a list that is not empty.')
    if not _is_named(rows[0], signature):
        return _bare(rows, signature)
    names = rows[0].keys()
    _check_names(names, signature)
    for number, row in enumerate(rows):
        if type(row) is not dict or row.keys() != names:
            raise invalid(f"Instance {number} must be an object with the keys {sorted(names)}.")
    return {name: [row[name] for row in rows] for name in names}


def _columns(value: Any, signature: Signature) -> dict[str, Any]:
    if not _is_named(value, signature):
        return _bare(value, signature)
    known = {name: value[name] for name in signature.inputs if name in value}
    _check_names(known, signature)
    return known


def encode_rest(outputs: Tensors, by_row: bool) -> bytes:
    if by_row:
        for name, tensor in outputs.items():
            if not tensor.ndim:
                raise invalid(f'The output {name!r} is a scalar, so it has no rows. Send "inputs".')
    if len(outputs) == 1:
        ((name, tensor),) = outputs.items()
        text = json_tensor.encode(tensor, name)
        return (b'{"predictions":%b}' if by_row else b'{"outputs":%b}') % text
    members = b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in outputs)
    if not by_row:
        values = tuple(json_tensor.encode(tensor, name) for name, tensor in outputs.items())
        return b'{"outputs":{%b}}' % (members % values)
    if len(set(map(len, outputs.values()))) > 1:
        raise invalid('The outputs differ in their number of rows. Send "inputs".')
    columns = [json_tensor.encode_rows(tensor, name) for name, tensor in outputs.items()]
    rows = map((b"{%b}" % members).__mod__, zip(*columns, strict=True))
    return b'{"predictions":[%b]}' % b",".join(rows)


def decode_grpc(body: wire.Buffer, signatures: Signatures, max_bytes: int) -> Predict:
    contents: dict[bytes, memoryview] = {}
    if len(body) > _LARGE_PROTO:
        body, contents = _lift_contents(memoryview(body))
    request = protos.parse(protos.PredictRequest, body)
    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    signature = find_signature(signatures, name, Code.FAILED_PRECONDITION)
    sent, inputs = request.inputs, {}
    for key in sent:
        spec, proto = signature.inputs.get(key), sent[key]
        if spec is None:
            break
        if spec.dtype is None or NUMPY_TYPES.get(proto.dtype) is not spec.dtype:
            _check_dtype(key, proto.dtype, spec.dtype)
        try:
            content = contents.get(key.encode()) if contents else None
            inputs[key] = tensor_proto.decode(proto, max_bytes, content)
        except ServingError as error:
            raise invalid(f"Input {key!r}: {error}") from error
    if not len(inputs) == len(sent) == len(signature.inputs):
        _check_names(sent, signature)
    wanted = tuple(request.output_filter)
    if wanted and len(signature.outputs.keys() & wanted) != len(wanted):
        raise invalid(f"output_filter may name each of {sorted(signature.outputs)} once.")
    return Predict(name, inputs, wanted)


def _check_dtype(key: str, sent: int, expected: Any) -> None:
    if expected is None:
        raise invalid(f"The input {key!r} has a type that cannot be sent.")
    if PROTO_TYPES[expected] != sent:
        wanted = type_name(PROTO_TYPES[expected])
        raise invalid(f"The input {key!r} must be {wanted}, but is {type_name(sent)}.")


def _lift_contents(body: memoryview) -> tuple[wire.Buffer, dict[bytes, memoryview]]:
    """The request without its inputs' `tensor_content`, and views of those by input name."""
    parts: list[wire.Buffer] = []
    contents: dict[bytes, memoryview] = {}
    for number, entry, whole in wire.split_fields(body, 256) or [(0, body, body)]:
        if number != 2:
            parts.append(whole)
            continue
        match wire.split_fields(entry, 2):
            case [(1, key, key_field), (2, tensor, _)] if fields := wire.split_fields(tensor, 8):
                contents.pop(bytes(key), None)
                rest = b"".join([f[2] for f in fields if f[0] != tensor_proto.CONTENT_FIELD])
                contents |= {bytes(key): f[1] for f in fields if f[0] == tensor_proto.CONTENT_FIELD}
                parts.append(wire.field(2, bytes(key_field) + wire.field(2, rest)))
            case _:
                return body, {}
    return b"".join(parts), contents


def encode_grpc(outputs: Tensors, model_spec: bytes, as_content: bool = False) -> bytes:
    """`model_spec` is a serialized PredictResponse that holds nothing else."""
    parts = [model_spec]
    for name, tensor in outputs.items():
        value = tensor_proto.encode(tensor, as_content)
        parts += _entry_head(name, len(value)), value
    return b"".join(parts)


@lru_cache(4096)
def _entry_head(name: str, size: int) -> bytes:
    inner = wire.field(1, name.encode()) + wire.field_head(2, size)
    return wire.field_head(1, len(inner) + size) + inner
