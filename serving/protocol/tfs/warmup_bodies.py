"""A warmup file's requests, as REST predict bodies."""

from itertools import islice

import orjson

from serving.core.tensors import Tensors
from serving.protocol import json_tensor, protos, tensor_proto, tfrecord
from serving.protocol.tfs import codecs, examples, outlines, prediction_log

_MAX_BODIES, _MAX_BYTES = 20, 1 << 30


def bodies(data: bytes) -> list[bytes]:
    records = filter(None, map(prediction_log.read, tfrecord.decode(data)))
    return [_body(*_inputs(*each)) for each in islice(records, _MAX_BODIES)]


def _inputs(codec: str, request: bytes) -> tuple[str, Tensors]:
    if codec == codecs.GrpcPredict.name:
        parsed = protos.parse(protos.PredictRequest, request)
        inputs = {
            name: tensor_proto.decode(each, _MAX_BYTES) for name, each in parsed.inputs.items()
        }
        return parsed.model_spec.signature_name, inputs
    given = protos.parse(outlines.ExamplesRequest, request)
    if codec == codecs.GrpcMultiInference.name:
        spec = protos.parse(protos.MultiInferenceRequest, request).tasks[0].model_spec
    else:
        spec = protos.parse(protos.ModelSpec, b"".join(given.model_spec))
    return spec.signature_name, {
        "inputs": examples.as_tensor(*examples.decode_grpc(given.input), _MAX_BYTES)
    }


def _body(signature: str, inputs: Tensors) -> bytes:
    values = {name: orjson.Fragment(json_tensor.encode(each, "")) for name, each in inputs.items()}
    return orjson.dumps({"signature_name": signature, "inputs": values})
