"""gRPC's own services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from deployments.gateway.context import Context, Headers
from deployments.gateway.http2 import Receive, Send
from serving.errors import Code, ServingError
from serving.protocol import framing, protos

HEALTH_CHECK, _HEALTH_WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
# The two versions of reflection have the same messages.
STREAMS = {
    _HEALTH_WATCH,
    *(f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")),
}
_SERVICES = (
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "grpc.health.v1.Health",
)
_CHECKED = {"", *_SERVICES, "PredictionService", "ModelService"}
_MAX_MESSAGE = 64 << 10

_health_file = descriptor_pb2.FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
protos.FILES[_health_file.name] = _health_file
protos.POOL.Add(_health_file)


def _health(context: Context, message: bytes | memoryview) -> str:
    if protos.parse(health_pb2.HealthCheckRequest, message).service not in _CHECKED:
        return "SERVICE_UNKNOWN"
    return "SERVING" if context.is_ready() else "NOT_SERVING"


def check_health(context: Context, message: memoryview) -> bytes:
    if (state := _health(context, message)) == "SERVICE_UNKNOWN":
        raise ServingError(Code.NOT_FOUND, "There is no such service.")
    return bytes(health_pb2.HealthCheckResponse(status=state).SerializeToString())


async def stream(
    context: Context, path: str, headers: Headers, receive: Receive, send: Send
) -> None:
    start = {"type": "http.response.start", "status": 200, "trailers": True}
    await send(start | {"headers": [(b"content-type", b"application/grpc")]})
    trailers = [(b"grpc-status", b"0")]
    try:
        if path != _HEALTH_WATCH:
            context.check_key(headers)
        async for message in _messages(receive):
            replies = _watch(context, message) if path == _HEALTH_WATCH else _reflect(message)
            async for reply in replies:
                frame = framing.grpc_frame(reply.SerializeToString())
                await send({"type": "http.response.body", "body": frame, "more_body": True})
    except ServingError as error:
        trailers = framing.to_grpc(error)
    await send({"type": "http.response.body", "body": b""})
    await send({"type": "http.response.trailers", "headers": trailers})


async def _messages(receive: Receive) -> AsyncIterator[bytes]:
    held, more = b"", True
    while more:
        event = await receive()
        held, more = held + event.get("body", b""), event.get("more_body", False)
        while len(held) >= (end := 5 + int.from_bytes(held[1:5], "big")):
            yield held[5:end]
            held = held[end:]
        if len(held) > _MAX_MESSAGE:
            raise ServingError(Code.RESOURCE_EXHAUSTED, "The message is too large.")


async def _watch(context: Context, message: bytes) -> AsyncIterator[Any]:
    told = None
    while True:
        if (state := _health(context, message)) != told:
            yield health_pb2.HealthCheckResponse(status=(told := state))
        if context.stopping:
            return
        await asyncio.sleep(0.2)


async def _reflect(message: bytes) -> AsyncIterator[Any]:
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
    for name in names:
        names += [each for each in protos.FILES[name].dependency if each not in names]
    serialized = [protos.FILES[name].SerializeToString() for name in names]
    reply.file_descriptor_response.file_descriptor_proto.extend(serialized)
