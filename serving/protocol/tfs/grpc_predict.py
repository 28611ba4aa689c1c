"""Predict over gRPC. An input's `tensor_content` is not copied: its array is a view of the body."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from serving.core.tensors import DEFAULT_SIGNATURE, Run, Signature, Tensors
from serving.errors import Code, ServingError, invalid
from serving.protocol import protos, tensor_proto, tensor_stack, wire
from serving.protocol.signature import PROTO_TYPES, type_name
from serving.protocol.tfs import outlines
from serving.protocol.tfs.predict import (
    Group,
    Signatures,
    check_names,
    find_signature,
    group_inputs,
    in_order,
)

_LARGE = 128 << 10
_MAX_LAYOUTS, _MAX_LAYOUT_BYTES = 256, 4096
_FEW_INPUTS = 3
_EMPTY = np.empty(0)
Spans = dict[bytes, wire.Span]


class _Layout(NamedTuple):
    """A request that was checked, less its values. Clients send the same one again and again."""

    between: list[tuple[slice, bytes]]
    tensors: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]
    signature: str
    outputs: tuple[str, ...]


class Decoder:
    def __init__(self, signatures: Signatures, max_bytes: int) -> None:
        self._signatures, self._max_bytes = signatures, max_bytes
        self._layouts: dict[int, _Layout | None] = {}  # By the size of the body.
        self._has_many_inputs = any(len(each.inputs) > _FEW_INPUTS for each in signatures.values())
        self._plan = lru_cache(256)(self._make_plan)

    def decode(self, body: wire.Buffer) -> Run:
        size = len(body)
        if layout := self._layouts.get(size):
            between, tensors, signature, outputs = layout
            for place, expected in between:
                if body[place] != expected:
                    break
            else:
                inputs = {}
                for name, shape, dtype, start in tensors:
                    inputs[name] = np.ndarray(shape, dtype, body, start)
                return signature, inputs, outputs
        if self._has_many_inputs and (run := self.decode_alike([body])):
            return run
        new = size not in self._layouts and len(self._layouts) < _MAX_LAYOUTS
        rest, spans = _lift_contents(body) if new or size > _LARGE else (body, {})
        run = self._parse(rest, {key: body[span.start : span.end] for key, span in spans.items()})
        if new:
            self._layouts[size] = _layout(body, spans, run)
        return run

    def decode_alike(self, bodies: list[Any]) -> Run | None:
        """The rows of these calls as one run. None unless they are plain and of equal shapes."""
        if max(map(len, bodies)) > _LARGE:
            return None
        try:
            requests = list(map(outlines.PredictRequest.FromString, bodies))
            (header,) = {(*each.model_spec, None, *each.output_filter) for each in requests}
            name, groups, outputs = self._plan(header)
            sent = [each.inputs for each in requests]
            inputs = dict.fromkeys(self._signatures[name].inputs, _EMPTY)
            if set(map(len, sent)) != {len(inputs)}:
                return None
            for group in groups:
                serialized = list(chain.from_iterable(map(group.pick, sent)))
                stacked = tensor_stack.decode(serialized, group.dtype)
                _, rows, *shape = stacked.shape
                inputs |= group.split(stacked, len(bodies) * rows, shape)
        except (DecodeError, LookupError, ServingError, ValueError):
            return None
        return name, inputs, outputs

    def _make_plan(self, header: tuple[Any, ...]) -> tuple[str, list[Group], tuple[str, ...]]:
        at = header.index(None)
        if sum(len(each or "") + 8 for each in header) > _MAX_LAYOUT_BYTES:
            raise ValueError("It is too long to keep.")
        name = (
            protos.ModelSpec.FromString(b"".join(header[:at])).signature_name or DEFAULT_SIGNATURE
        )
        signature = self._signatures[name]
        return name, group_inputs(signature, itemgetter), _outputs(signature, header[at + 1 :])

    def _parse(self, body: wire.Buffer, contents: dict[bytes, wire.Buffer]) -> Run:
        request = protos.parse(protos.PredictRequest, body)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = find_signature(self._signatures, name, Code.FAILED_PRECONDITION)
        sent, inputs = request.inputs, {}
        check_names(sent, signature)
        for key in sent:
            dtype, proto = signature.inputs[key].dtype, sent[key]
            if dtype is None:
                raise invalid(f"The input {key!r} has a type that cannot be sent.")
            if PROTO_TYPES[dtype] != proto.dtype:
                wanted = type_name(PROTO_TYPES[dtype])
                raise invalid(f"The input {key!r} must be {wanted}, not {type_name(proto.dtype)}.")
            try:
                inputs[key] = tensor_proto.decode(
                    proto, self._max_bytes, contents.get(key.encode())
                )
            except ServingError as error:
                raise invalid(f"Input {key!r}: {error}") from error
        return name, in_order(inputs, signature), _outputs(signature, request.output_filter)


def _outputs(signature: Signature, output_filter: Iterable[str]) -> tuple[str, ...]:
    wanted = tuple(sorted(output_filter))
    if len(signature.outputs.keys() & wanted) != len(wanted):
        raise invalid(f"output_filter may name each of {sorted(signature.outputs)} once.")
    return wanted or signature.output_names


def _lift_contents(body: wire.Buffer) -> tuple[wire.Buffer, Spans]:
    """The request without its inputs' `tensor_content`, and where those are, by input name."""
    parts: list[wire.Buffer] = []
    spans: Spans = {}
    for entry in wire.split_fields(body, 0, len(body), 256):
        if entry.number != 2:
            parts.append(body[entry.head : entry.end])
            continue
        pair = wire.split_fields(body, entry.start, entry.end, 2)
        if [each.number for each in pair] != [1, 2]:
            return body, {}
        key, fields = pair[0], wire.split_fields(body, pair[1].start, pair[1].end, 8)
        if not fields:
            return body, {}
        name, rest = bytes(body[key.start : key.end]), b""
        spans.pop(name, None)  # Of two entries with one key, the later wins.
        for each in fields:
            if each.number == tensor_proto.CONTENT_FIELD:
                spans[name] = each
            else:
                rest += body[each.head : each.end]
        parts.append(wire.field(2, wire.field(1, name) + wire.field(2, rest)))
    return b"".join(parts) if parts else body, spans


def _layout(body: wire.Buffer, spans: Spans, run: Run) -> _Layout | None:
    """Only where every input is plain bytes, which any other bytes could replace."""
    signature, inputs, outputs = run
    tensors: list[tuple[str, tuple[int, ...], np.dtype[Any], int]] = []
    for name, tensor in inputs.items():
        span = spans.get(name.encode())
        if not span or span.start == span.end or tensor.dtype.kind in "Ob":
            return None
        tensors.append((name, tensor.shape, tensor.dtype, span.start))
    edges = [0, *sorted(edge for span in spans.values() for edge in span[2:]), len(body)]
    places = [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    if sum(place.stop - place.start for place in places) > _MAX_LAYOUT_BYTES:
        return None
    return _Layout([(place, bytes(body[place])) for place in places], tensors, signature, outputs)


def encode(
    outputs: Tensors, model_spec: bytes, as_content: bool = False, as_request: bool = False
) -> bytes:
    """`model_spec` is a serialized PredictResponse, or PredictRequest, that holds nothing else."""
    parts: list[Any] = [model_spec]
    for name, tensor in outputs.items():
        plain = as_content or (as_request and tensor.dtype.kind != "O")
        if head := _raw_entry_head(name, tensor.dtype, tensor.shape, plain, as_request):
            parts += head, tensor.tobytes() if tensor.size < 4096 else tensor.ravel().view("B")
        else:
            value = tensor_proto.encode(tensor, plain)
            parts += _entry_head(name, len(value), as_request), value
    return b"".join(parts)


def encode_alike(
    outputs: Tensors, sizes: list[int], model_spec: bytes, as_content: bool
) -> list[bytes]:
    """A reply for each of `sizes`, which are equal. Empty unless the outputs are plain bytes."""
    count, columns = len(sizes), list[Iterable[Any]]([repeat(model_spec)])
    for name, tensor in outputs.items():
        if not (
            head := _raw_entry_head(name, tensor.dtype, (sizes[0], *tensor.shape[1:]), as_content)
        ):
            return []
        rows = np.ascontiguousarray(tensor[: sum(sizes)]).reshape(count, -1).view("B")
        columns += (
            repeat(head),
            rows if rows.size > _LARGE else rows.view(f"V{rows.shape[1]}").ravel().tolist(),
        )
    return list(map(b"".join, zip(*columns, strict=False)))


@lru_cache(4096)
def _raw_entry_head(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    as_content: bool,
    as_request: bool = False,
) -> bytes:
    head, raw_size = tensor_proto.head(dtype, shape, as_content)
    return _entry_head(name, len(head) + raw_size, as_request) + head if raw_size else b""


def _entry_head(name: str, size: int, as_request: bool) -> bytes:
    inner = wire.field(1, name.encode()) + wire.field_head(2, size)
    return wire.field_head(2 if as_request else 1, len(inner) + size) + inner
