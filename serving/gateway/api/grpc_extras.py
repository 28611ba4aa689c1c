"""gRPC's own services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from serving.errors import Code, ServingError
from serving.gateway.api.context import Context
from serving.gateway.api.grpc_models import Method
from serving.gateway.net.http2 import Stream
from serving.protocol import protos

HEALTH = b"/grpc.health.v1.Health/"
_SERVICES = (
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "grpc.health.v1.Health",
)
_CHECKED = {"", *_SERVICES, "PredictionService", "ModelService"}


def _health(context: Context, message: memoryview) -> str:
    if protos.parse(health_pb2.HealthCheckRequest, message).service not in _CHECKED:
        return "SERVICE_UNKNOWN"
    return "SERVING" if context.is_ready() else "NOT_SERVING"


async def _check_health(context: Context, stream: Stream, message: memoryview) -> Any:
    if (state := _health(context, message)) == "SERVICE_UNKNOWN":
        raise ServingError(Code.NOT_FOUND, "There is no such service.")
    return health_pb2.HealthCheckResponse(status=state)


async def _watch(context: Context, message: memoryview) -> AsyncIterator[Any]:
    told = None
    while True:
        last = context.clients.closing  # Read first, so that the last word is NOT_SERVING.
        if (state := _health(context, message)) != told:
            yield health_pb2.HealthCheckResponse(status=(told := state))
        if last:
            return
        await asyncio.sleep(0.2)


async def _reflect(context: Context, message: memoryview) -> AsyncIterator[Any]:
    request = protos.parse(reflection_pb2.ServerReflectionRequest, message)
    reply = reflection_pb2.ServerReflectionResponse(original_request=request)
    reply.error_response.error_code, reply.error_response.error_message = (
        Code.NOT_FOUND,
        "not found",
    )
    with suppress(KeyError):
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in _SERVICES:
                    reply.list_services_response.service.add(name=name)
            case "file_by_filename":
                _describe(reply, [request.file_by_filename])
            case "file_containing_symbol":
                _describe(reply, [_file_of(request.file_containing_symbol)])
    yield reply


def _file_of(symbol: str) -> str:
    service = symbol.rpartition(".")[0]  # The pool does not find a method by its full name.
    return str(
        protos.POOL.FindFileContainingSymbol(service if service in _SERVICES else symbol).name
    )


def _describe(reply: Any, names: list[str]) -> None:
    """A file and all that it imports."""
    files = [protos.POOL.FindFileByName(name) for name in names]
    for file in files:
        files += [each for each in file.dependencies if each not in files]
    reply.file_descriptor_response.file_descriptor_proto.extend(f.serialized_pb for f in files)


METHODS: dict[bytes, Method] = {HEALTH + b"Check": _check_health}
# Each answers one message with any number of them. The two versions of reflection are alike.
STREAMS = {
    HEALTH + b"Watch": _watch,
    b"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": _reflect,
    b"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": _reflect,
}
