"""Call a served model from Python, anywhere on the same Ray cluster."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import ray

from deployments import worker
from serving.core.routes import ModelSpec
from serving.core.tensors import STRING, Tensor, Tensors
from serving.errors import Code, ServingError
from serving.protocol import protos, tensor_proto


class Prediction(NamedTuple):
    outputs: Tensors
    version: int


class Model:
    """A model by name, and by version or label. It follows swaps and moved labels."""

    def __init__(
        self, name: str, version: int | None = None, label: str | None = None, app: str = "tenserve"
    ) -> None:
        if version is not None and label is not None:
            raise ValueError("Give a version or a label, not both.")
        self._spec, self._app = ModelSpec(name, version, label), app
        self._gateway: Any = None

    async def predict(
        self, inputs: Mapping[str, Tensor], signature: str = "", timeout: float = 30
    ) -> Prediction:
        """The arrays must have the signature's dtypes. Raises ServingError."""
        request = protos.PredictRequest(
            model_spec={"name": self._spec.name, "signature_name": signature}
        )
        for name, value in inputs.items():
            request.inputs[name].MergeFromString(tensor_proto.encode(_as_tensor(value)))
        if not ray.is_initialized():
            _join_cluster()
        try:
            answer = await asyncio.wait_for(
                self._call(request.SerializeToString(), timeout), timeout + 1
            )
        except Exception as error:
            self._gateway = None  # It may have been replaced.
            raise ServingError(Code.UNAVAILABLE, f"The app {self._app} did not answer.") from error
        if isinstance(answer, ServingError):
            raise answer
        reply = protos.PredictResponse.FromString(answer)
        outputs = {name: tensor_proto.decode(proto, 2**40) for name, proto in reply.outputs.items()}
        return Prediction(outputs, reply.model_spec.version.value)

    async def _call(self, request: bytes, timeout: float) -> Any:
        if self._gateway is None:
            name = await worker.WatcherClient(self._app)("head_gateway")
            self._gateway = worker.connect(worker.GATEWAY, name)
        return await self._gateway.predict.remote(self._spec, request, timeout)


def _join_cluster() -> None:
    """Left to itself, Ray would start an empty cluster where it finds none."""
    try:
        ray.init(address="auto")
    except Exception as error:
        text = "Found no Ray cluster to join. Call ray.init(address=...) first."
        raise ServingError(Code.UNAVAILABLE, text) from error


def _as_tensor(value: Any) -> Tensor:
    tensor = np.asarray(value)
    if tensor.dtype.kind not in "SUO":
        return tensor
    encoded = [
        each.encode() if isinstance(each, str) else each for each in np.asarray(value, STRING).flat
    ]
    return np.array(encoded, STRING).reshape(tensor.shape)
