"""How a model calls other models: through its node's gateway, on behalf of its own caller."""

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from serving.core.calls import Call, Fate, NotReplayed, Options, Reply
from serving.core.routes import ModelSpec
from serving.core.tensors import Tensors
from serving.errors import Code, ServingError
from serving.protocol.tfs import codecs, grpc_client

_USUAL_SECONDS = 30.0


@dataclass(frozen=True)
class Caller:
    """The call that a model is answering."""

    deadline: float = field(default_factory=lambda: time.monotonic() + _USUAL_SECONDS)
    chain: tuple[str, ...] = ()  # The models that wait for it, outermost first.
    replay: bool = False  # It may have run before, so it must write no state.
    trace: str = ""  # A `traceparent`.


@dataclass(frozen=True)
class Models:
    """The other models, as one version sees them."""

    name: str
    version: int
    uses: tuple[ModelSpec, ...]
    send: Callable[[Call], Reply]

    def predict(
        self, caller: Caller, name: str, inputs: Mapping[str, Any], signature: str = ""
    ) -> Tensors:
        spec = next((each for each in self.uses if each.name == name), ModelSpec(name))
        options = Options(
            replay=caller.replay, chain=(*caller.chain, self.name), trace=caller.trace
        )
        body = memoryview(grpc_client.request(spec, signature, inputs))
        reply = self.send(
            Call(codecs.GrpcPredict.name, body, options, 0, caller.deadline - time.monotonic())
        )
        if reply.fate is Fate.NOT_REPLAYED:
            raise NotReplayed
        if reply.code:
            # To the outer caller, a part that is missing is not a model that it named wrongly.
            code = Code.FAILED_PRECONDITION if reply.code is Code.NOT_FOUND else reply.code
            raise ServingError(code, f"In {name}: {reply.body.decode()}")
        return grpc_client.outputs(reply.body)[0]


CALLER: ContextVar[Caller] = ContextVar("caller")  # Set for a servable that `calls_models`.
MODELS: ContextVar[Models] = ContextVar("models")  # Set while a version loads.
