"""ModelInfer and ModelStreamInfer. A large raw input's array is a view of the body."""

from typing import Any

import numpy as np

from serving.core.calls import LARGE_BODY
from serving.core.routes import ModelSpec
from serving.core.tensors import STRING, Tensor, Tensors, TensorSpec
from serving.errors import invalid
from serving.protocol import protos, wire
from serving.protocol.codec import Codec, Request
from serving.protocol.open_inference import infer, tensors
from serving.protocol.open_inference.infer import InferRequest
from serving.protocol.open_inference.messages import RAW_INPUT_FIELD, RAW_OUTPUT_FIELD, SCHEMA

_ADDRESS, _REQUEST = SCHEMA["Address"], SCHEMA["ModelInferRequest"]
_RESPONSE = SCHEMA["ModelInferResponse"]
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{n: f"{n.lower()}_contents" for n in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def _lift_raw(body: wire.Buffer) -> tuple[wire.Buffer, list[wire.Buffer]]:
    """A large request without its raw inputs, and those."""
    fields = wire.split_fields(body, 0, len(body), 256) if len(body) > LARGE_BODY else []
    if not fields:
        return body, []
    rest = b"".join([body[e.head : e.end] for e in fields if e.number != RAW_INPUT_FIELD])
    return rest, [body[e.start : e.end] for e in fields if e.number == RAW_INPUT_FIELD]


def address(body: wire.Buffer) -> Any:
    """A request's model name, version and id."""
    return protos.parse(_ADDRESS, _lift_raw(body)[0])


def _typed(given: Any, dtype: np.dtype[Any]) -> Tensor:
    if given.datatype not in _CONTENTS:
        raise invalid(f"{given.datatype} must be sent in raw_input_contents.")
    name = _CONTENTS[given.datatype]
    if any(field.name != name for field, _ in given.contents.ListFields()):
        raise invalid(f"{given.datatype} values go in {name}.")
    values = getattr(given.contents, name)
    if dtype == STRING:
        return np.fromiter(values, STRING, len(values))
    wide = np.asarray(values, np.uint64 if dtype.kind == "u" else None)
    narrow = wide.astype(dtype, copy=False)
    if dtype.kind in "iu" and (narrow != wide).any():
        raise invalid(f"A value is out of range for {given.datatype}.")
    return narrow


class GrpcInfer(Codec):
    name, protocol, operation = "grpc/infer", "GRPC", "Predict"

    @staticmethod
    def find_model(body: wire.Buffer) -> ModelSpec:
        found = address(body)
        if not 0 < len(found.model_name) <= 8192:
            raise invalid("model_name is empty, or too long.")
        return infer.model_spec(found.model_name, found.model_version)

    def decode(self, body: wire.Buffer) -> Request:
        rest, raw = _lift_raw(body)
        request = protos.parse(_REQUEST, rest)
        inputs, raw = list(request.inputs), raw or list(request.raw_input_contents)
        if raw and (len(raw) != len(inputs) or any(each.contents.ByteSize() for each in inputs)):
            raise invalid("Send one raw_input_contents for each input and no contents, or none.")
        for each in (*inputs, *request.outputs):
            infer.check_parameters(each.parameters)

        def decode(place: int, spec: TensorSpec) -> Tensor:
            given, limit = inputs[place], self.served.options.max_tensor_bytes
            shape = list(given.shape)
            dtype = tensors.checked(spec, given.datatype, shape, limit)
            if raw:
                return tensors.from_raw(raw[place], dtype, shape)
            return tensors.shaped(_typed(given, dtype), shape)

        parameters, signature = request.parameters, ""
        if infer.SIGNATURE in parameters and not (
            signature := parameters[infer.SIGNATURE].string_param
        ):
            raise invalid(f"The parameter {infer.SIGNATURE} must be a string that is not empty.")
        names, outputs = [each.name for each in inputs], [each.name for each in request.outputs]
        run = infer.read_run(self.served, signature, names, decode, outputs)
        wants_final = infer.WANTS_FINAL in parameters and parameters[infer.WANTS_FINAL].bool_param
        return InferRequest([run], id=request.id, wants_final=wants_final)

    def _parts(
        self, request: Any, outputs: Tensors, final: bool | None = None
    ) -> list[wire.Buffer]:
        served, raw = self.served, list[wire.Buffer]()
        reply = _RESPONSE(model_name=served.name, model_version=str(served.version), id=request.id)
        if final is not None:
            reply.parameters[infer.FINAL].bool_param = final
        for name, tensor in outputs.items():
            reply.outputs.add(
                name=name, datatype=tensors.datatype(name, tensor.dtype), shape=tensor.shape
            )
            data = tensors.to_raw(tensor)
            raw += wire.field_head(RAW_OUTPUT_FIELD, len(data)), data
        return [reply.SerializeToString(), *raw]

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        return b"".join(self._parts(request, results[0]))


class GrpcStreamInfer(GrpcInfer):
    name, streams = "grpc/stream_infer", True

    def _wrapped(self, request: Any, outputs: Tensors, final: bool) -> bytes:
        parts = self._parts(request, outputs, final)
        return b"".join([wire.field_head(2, sum(map(len, parts))), *parts])

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        final = not self.served.signatures[request.runs[0][0]].streams
        return self._wrapped(request, results[0], final)

    def encode_end(self, request: Any) -> bytes:
        return self._wrapped(request, {}, True) if request.wants_final else b""
