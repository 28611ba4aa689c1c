"""Inference over REST, with tensors as JSON or as bytes after it.

HTTP gives the length of the JSON in a header. Here it is the first four bytes of a body.
"""

from typing import Any

import orjson

from serving.core.tensors import STRING, Tensor, Tensors, TensorSpec
from serving.errors import invalid
from serving.protocol import json_document, json_tensor
from serving.protocol.codec import Codec, Request
from serving.protocol.json_document import Block
from serving.protocol.open_inference import infer, tensors
from serving.protocol.open_inference.infer import InferRequest
from serving.protocol.wire import Buffer

LENGTH_HEADER = b"inference-header-content-length"
_KINDS = {str: "a string", dict: "an object", list: "a list", bool: "true or false", int: "a count"}


def pack(json_size: int, *parts: Buffer) -> bytes:
    return b"".join([json_size.to_bytes(4), *parts])


def unpack(body: Buffer) -> tuple[int, memoryview]:
    return int.from_bytes(body[:4]), memoryview(body)[4:]


def _member(holder: Any, name: str, kind: type, default: Any = None) -> Any:
    if type(holder) is not dict:
        raise invalid("Each input and output must be an object.")
    value = default if holder.get(name) is None else holder[name]
    if type(value) is Block and kind is list:
        value = value.node.as_list()
    if type(value) is not kind:
        raise invalid(f'"{name}" must be {_KINDS[kind]}.')
    return value


class RestInfer(Codec):
    name, protocol, operation = "rest/infer", "REST", "Predict"

    def decode(self, body: Buffer) -> Request:
        (size, body), limit = unpack(body), self.served.options.max_tensor_bytes
        document, raw = json_document.parse_tensors(body[:size], limit), body[size:]
        inputs, parameters = (
            _member(document, "inputs", list),
            _member(document, "parameters", dict, {}),
        )
        outputs = _member(document, "outputs", list, [])
        for each in (*inputs, *outputs):
            infer.check_parameters(_member(each, "parameters", dict, {}))

        def decode(place: int, spec: TensorSpec) -> Tensor:
            nonlocal raw
            given = inputs[place]
            shape, own = _member(given, "shape", list), _member(given, "parameters", dict, {})
            if not all(type(each) is int for each in shape):
                raise invalid('"shape" must be a list of sizes.')
            dtype = tensors.checked(spec, given.get("datatype"), shape, limit)
            if "binary_data_size" in own:
                if not 0 <= (count := _member(own, "binary_data_size", int)) <= len(raw):
                    raise invalid("binary_data_size is more than what follows the JSON.")
                data, raw = raw[:count], raw[count:]
                return tensors.from_raw(data, dtype, shape)
            if "data" not in given:
                raise invalid('It needs "data", or the parameter binary_data_size.')
            values = json_tensor.decode(given["data"], dtype)
            if values.ndim > 1 and list(values.shape) != shape:
                raise invalid(f"Its lists are nested as {list(values.shape)}, not as its shape.")
            return tensors.shaped(values, shape)

        run = infer.read_run(
            self.served,
            _member(parameters, infer.SIGNATURE, str, ""),
            [_member(each, "name", str) for each in inputs],
            decode,
            [_member(each, "name", str) for each in outputs],
        )
        if len(raw):
            raise invalid(f"{len(raw)} bytes after the JSON belong to no input.")
        usual = _member(parameters, "binary_data_output", bool, False)
        as_raw = dict.fromkeys(run[2], usual) | {
            each["name"]: _member(each.get("parameters") or {}, "binary_data", bool, usual)
            for each in outputs
        }
        chosen = frozenset(filter(as_raw.get, as_raw))
        return InferRequest([run], id=_member(document, "id", str, ""), as_raw=chosen)

    def _document(self, request: Any, outputs: Tensors, raw: dict[str, Buffer]) -> bytes:
        described = []
        for name, tensor in outputs.items():
            entry = {
                "name": name,
                "datatype": tensors.datatype(name, tensor.dtype),
                "shape": tensor.shape,
            }
            if name in raw:
                described.append(entry | {"parameters": {"binary_data_size": len(raw[name])}})
            else:
                # The name is left out: here `_bytes` at its end asks for nothing.
                data = json_tensor.encode(tensor.ravel(), "" if tensor.dtype == STRING else name)
                described.append(entry | {"data": orjson.Fragment(data)})
        named = {"model_name": self.served.name, "model_version": str(self.served.version)}
        return orjson.dumps(named | {"id": request.id, "outputs": described})

    def encode(self, request: Any, results: list[Tensors]) -> bytes:
        raw = {name: tensors.to_raw(t) for name, t in results[0].items() if name in request.as_raw}
        document = self._document(request, results[0], raw)
        return pack(len(document), document, *raw.values())


class RestStreamInfer(RestInfer):
    """Each result is a server-sent event, which is text."""

    name, streams = "rest/stream_infer", True

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        return b"data: %b\n\n" % self._document(request, results[0], {})
