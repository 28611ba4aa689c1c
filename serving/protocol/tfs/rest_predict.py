"""Predict over REST, in the row and the columnar format."""

from collections.abc import Collection, Iterable
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import orjson

from serving.core.calls import LARGE_BODY
from serving.core.tensors import DEFAULT_SIGNATURE, Run, Signature, Tensors
from serving.errors import Code, ServingError, invalid
from serving.protocol import json_document, json_tensor, wire
from serving.protocol.json_arrays import Span
from serving.protocol.json_document import Block
from serving.protocol.tfs import rest_rows
from serving.protocol.tfs.predict import Signatures, check_names, find_signature, in_order


def signature_name(document: dict[str, Any]) -> str:
    name = document.get("signature_name", "")
    if type(name) is not str:
        raise invalid('"signature_name" must be a string.')
    return name or DEFAULT_SIGNATURE


class Decoder:
    """After a call with rows of small objects, the next is first read as such, which is faster."""

    def __init__(self, signatures: Signatures, max_bytes: int = 1 << 30) -> None:
        self._signatures, self._max_bytes = signatures, max_bytes
        self._reader_for = cache(lambda name, bare: rest_rows.reader(name, signatures[name], bare))
        self._reader: rest_rows.Reader | None = None

    def decode(self, body: wire.Buffer) -> tuple[Run, bool]:
        """Also whether the request is in the row format."""
        if self._reader and (found := self.decode_rows([body])):
            return found[0], True
        document = json_document.parse_tensors(body, self._max_bytes)
        run, by_row = _read(document, self._signatures)
        first = by_row and type(rows := document["instances"]) is list and rows[0]
        bare = json_tensor.is_b64(first)
        self._reader = self._reader_for(run[0], bare) if bare or _is_flat(first) else None
        return run, by_row

    def decode_rows(self, bodies: list[Any]) -> tuple[Run, list[int]] | None:
        reader = self._reader
        if not reader or max(map(len, bodies)) > json_document.HUGE_BODY:
            return None
        return reader.decode(bodies)

    def decode_together(self, bodies: list[Any]) -> tuple[Run, list[int]] | None:
        """Calls in the row format as one run, with each call's rows. Raises if they are unalike."""
        if self._reader or max(map(len, bodies)) > LARGE_BODY:
            return self.decode_rows(bodies)
        runs, by_row = zip(*map(self.decode, bodies), strict=True)
        name, first, outputs = runs[0]
        if not all(by_row) or len(first) != 1 or any(run[0] != name for run in runs):
            return None
        (key,) = first
        tensors = [run[1][key] for run in runs]
        if not all(each.size for each in tensors):
            return None
        return (name, {key: np.concatenate(tensors)}, outputs), list(map(len, tensors))


def _is_flat(row: Any) -> bool:
    return type(row) is dict and {Block, Span, dict}.isdisjoint(map(type, row.values()))


def _read(document: dict[str, Any], signatures: Signatures) -> tuple[Run, bool]:
    name = signature_name(document) if "signature_name" in document else DEFAULT_SIGNATURE
    signature = signatures.get(name) or find_signature(signatures, name, Code.INVALID_ARGUMENT)
    by_row = "instances" in document
    if by_row == ("inputs" in document):
        raise invalid('Send exactly one of "instances" and "inputs".')
    value = document["instances" if by_row else "inputs"]
    bare = type(value) in (Block, Span) or (
        type(value) is list and value and type(value[0]) is not dict
    )
    if bare and signature.sole_input:
        columns = {signature.sole_input: value}
    else:
        columns = _rows_to_columns(value, signature) if by_row else _columns(value, signature)
    inputs = {}
    for key in columns:
        dtype = signature.inputs[key].dtype
        if dtype is None or dtype.kind == "c":
            code = Code.INVALID_ARGUMENT if by_row else Code.UNIMPLEMENTED
            raise ServingError(code, f"JSON cannot hold the type of the input {key!r}.")
        try:
            inputs[key] = json_tensor.decode(columns[key], dtype)
        except ServingError as error:
            raise invalid(f"Input {key!r}: {error}") from error
    if not (signature.sole_input and inputs):
        inputs = in_order(inputs, signature)
    return (name, inputs, signature.output_names), by_row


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
    if type(rows) in (Block, Span):
        return _bare(rows, signature)
    if type(rows) is not list or not rows:
        raise invalid('"instances" must be a list that is not empty.')
    if not _is_named(rows[0], signature):
        return _bare(rows, signature)
    names = rows[0].keys()
    check_names(names, signature)
    for number, row in enumerate(rows):
        if type(row) is not dict or row.keys() != names:
            raise invalid(f"Instance {number} must be an object with the keys {sorted(names)}.")
    return {name: [row[name] for row in rows] for name in names}


def _columns(value: Any, signature: Signature) -> dict[str, Any]:
    if not _is_named(value, signature):
        return _bare(value, signature)
    known = {name: value[name] for name in signature.inputs if name in value}
    check_names(known, signature)
    return known


def encode(outputs: Tensors, by_row: bool) -> bytes:
    for name, tensor in outputs.items():
        if by_row and not tensor.ndim:
            raise invalid(f'The output {name!r} is a scalar, so it has no rows. Send "inputs".')
        if len(outputs) == 1:
            text = json_tensor.encode(tensor, name)
            return (b'{"predictions":%b}' if by_row else b'{"outputs":%b}') % text
    if by_row:
        return b'{"predictions":[%b]}' % b",".join(_encode_rows(outputs))
    values = tuple(json_tensor.encode(tensor, name) for name, tensor in outputs.items())
    return b'{"outputs":%b}' % (_template(outputs) % values)


def encode_apart(outputs: Tensors, sizes: list[int]) -> list[bytes]:
    """A reply in the row format for each of `sizes` rows, in order."""
    rows, ranges = _encode_rows(outputs), pairwise(accumulate(sizes, initial=0))
    return [b'{"predictions":[%b]}' % b",".join(rows[start:end]) for start, end in ranges]


def _encode_rows(outputs: Tensors) -> list[bytes]:
    if len(set(map(len, outputs.values()))) > 1:
        raise invalid('The outputs differ in their number of rows. Send "inputs".')
    columns = [json_tensor.encode_rows(tensor, name) for name, tensor in outputs.items()]
    if len(columns) == 1:
        return columns[0]
    return list(map(_template(outputs).__mod__, zip(*columns, strict=True)))


def _template(names: Iterable[str]) -> bytes:
    """A JSON object with %b for each name's value."""
    return b"{%b}" % b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in names)
