"""The Open Inference Protocol's RPCs, but for ModelInfer itself."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from serving.core.routes import ModelSpec, Table
from serving.errors import ServingError
from serving.gateway import streams
from serving.gateway.api.context import Context
from serving.gateway.api.grpc_models import Method
from serving.gateway.net.http2 import Stream
from serving.protocol import framing, protos
from serving.protocol.open_inference import grpc_infer, infer, metadata
from serving.protocol.open_inference.messages import SCHEMA, SERVICE

PREFIX = f"/{SERVICE}/".encode()
KEYLESS = PREFIX + b"ServerLive", PREFIX + b"ServerReady"
STREAM_INFER = PREFIX + b"ModelStreamInfer"


def _spec(request: Any) -> ModelSpec:
    return infer.model_spec(request.name, request.version)


ANSWERS: dict[str, Callable[[Context, Table, Any], dict[str, Any]]] = {
    "ServerLive": lambda *_: {"live": True},
    "ServerReady": lambda context, *_: {"ready": context.is_ready()},
    "ServerMetadata": lambda *_: metadata.server(),
    "ModelReady": lambda _, table, asked: {"ready": metadata.is_ready(table, _spec(asked))},
    "ModelMetadata": lambda _, table, asked: metadata.model(table, _spec(asked)),
    "RepositoryIndex": lambda _, table, asked: {"models": metadata.index(table, asked.ready)},
}


def _method(name: str) -> Method:
    async def answer(context: Context, stream: Stream, message: memoryview) -> Any:
        request = protos.parse(SCHEMA[f"{name}Request"], message)
        table = await context.plane.cold.table_for(
            getattr(request, "name", ""), name == "ModelMetadata"
        )
        return SCHEMA[f"{name}Response"](**ANSWERS[name](context, table, request))

    return answer


METHODS = {PREFIX + name.encode(): _method(name) for name in ANSWERS}


async def stream_infer(
    context: Context, stream: Stream, message: memoryview
) -> AsyncGenerator[bytes, None]:
    """One request's results. Its error is a result too, and the next request goes on."""
    timeout = stream.headers.get(b"grpc-timeout")
    deadline = stream.started + (framing.grpc_timeout(timeout) if timeout else 1e9)
    codec = grpc_infer.GrpcStreamInfer
    async with aclosing(
        streams.replies(context.plane, stream, codec, None, message, b"", deadline)
    ) as replies:
        async for reply in replies:
            if not reply.code:
                yield reply.body
                continue
            failure = SCHEMA["ModelStreamInferResponse"](
                error_message=reply.body.decode(errors="replace")
            )
            failure.infer_response.parameters[infer.FINAL].bool_param = True
            with suppress(ServingError):
                failure.infer_response.id = grpc_infer.address(message).id
            yield failure.SerializeToString()
