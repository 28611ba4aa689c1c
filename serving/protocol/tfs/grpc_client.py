"""A client's side of Predict: arrays to a request, and a reply to arrays."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from serving.core.routes import ModelSpec
from serving.core.tensors import STRING, Tensor, Tensors
from serving.errors import invalid
from serving.protocol import protos, tensor_proto
from serving.protocol.signature import PROTO_TYPES
from serving.protocol.tfs import grpc_predict


def as_tensor(value: Any) -> Tensor:
    """Text becomes UTF-8 bytes."""
    tensor = np.asarray(value, STRING if _holds_text(value) else None)
    if tensor.dtype.kind not in "SUO":
        return tensor
    flat = tensor.ravel().tolist()
    if not (types := set(map(type, flat))) <= {bytes}:
        if not all(issubclass(each, str | bytes) for each in types):
            raise invalid("It holds other values than numbers or strings, or is not rectangular.")
        flat = [each.encode() if isinstance(each, str) else bytes(each) for each in flat]
    return np.fromiter(flat, STRING, len(flat)).reshape(tensor.shape)


def _holds_text(value: Any) -> bool:
    """NumPy's own string types would drop a NUL at the end of each."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes)


@lru_cache(1024)
def _head(spec: ModelSpec, signature: str) -> bytes:
    request = protos.PredictRequest(model_spec={"name": spec.name, "signature_name": signature})
    if spec.version is not None:
        request.model_spec.version.value = spec.version
    elif spec.label is not None:
        request.model_spec.version_label = spec.label
    return bytes(request.SerializeToString())


def request(spec: ModelSpec, signature: str, inputs: Mapping[str, Any]) -> bytes:
    tensors = {name: as_tensor(value) for name, value in inputs.items()}
    for name, tensor in tensors.items():
        if tensor.dtype not in PROTO_TYPES:
            raise invalid(f"The input {name!r} has the type {tensor.dtype}, which cannot be sent.")
    return grpc_predict.encode(tensors, _head(spec, signature), as_request=True)


def outputs(body: bytes) -> tuple[Tensors, int]:
    """With the version that gave them."""
    reply = protos.PredictResponse.FromString(body)
    tensors = {name: tensor_proto.decode(each, 2**40) for name, each in reply.outputs.items()}
    return tensors, reply.model_spec.version.value
