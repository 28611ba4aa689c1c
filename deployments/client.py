"""Call a served model from Python, anywhere on the same Ray cluster."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments import worker
from serving.core.routes import ModelSpec
from serving.core.tensors import Tensors
from serving.errors import Code, ServingError, describe
from serving.protocol.tfs import grpc_client

_STARTING = threading.Lock()


class Prediction(NamedTuple):
    outputs: Tensors
    version: int


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """A Serve handle belongs to the loop that first used it, so all live on this one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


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
        self, inputs: Mapping[str, Any], signature: str = "", timeout: float = 30
    ) -> Prediction:
        """The arrays must have the signature's dtypes. Raises ServingError."""
        answer = await asyncio.wrap_future(self._start(inputs, signature, timeout))
        return Prediction(*grpc_client.outputs(answer))

    def predict_blocking(
        self, inputs: Mapping[str, Any], signature: str = "", timeout: float = 30
    ) -> Prediction:
        return Prediction(*grpc_client.outputs(self._start(inputs, signature, timeout).result()))

    def _start(self, inputs: Mapping[str, Any], signature: str, timeout: float) -> Future[bytes]:
        request = grpc_client.request(self._spec, signature, inputs)
        with _STARTING:
            if not ray.is_initialized():
                _join_cluster()
            return asyncio.run_coroutine_threadsafe(self._ask(request, float(timeout)), _loop())

    async def _ask(self, request: bytes, timeout: float) -> bytes:
        try:
            async with asyncio.timeout(timeout + 1):
                if self._gateway is None:
                    name = await worker.watcher_client(self._app)("head_gateway")
                    self._gateway = worker.connect(worker.GATEWAY, name)
                answer: bytes | ServingError = await self._gateway.predict.remote(request, timeout)
        except (RayError, RayServeException, ServingError, TimeoutError) as error:
            self._gateway = None  # It may have been replaced.
            text = f"The app {self._app} did not answer. {describe(error)}"
            raise ServingError(Code.UNAVAILABLE, text) from error
        if isinstance(answer, ServingError):
            raise answer
        return answer


def _join_cluster() -> None:
    """Left to itself, Ray would start an empty cluster where it finds none."""
    try:
        ray.init(address="auto")
    except Exception as error:
        text = "Found no Ray cluster to join. Call ray.init(address=...) first."
        raise ServingError(Code.UNAVAILABLE, text) from error
