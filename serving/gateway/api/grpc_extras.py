"""gRPC's own services: health and reflection."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from grpc_health.v1 import health_pb2

from serving.errors import Code, ServingError
from serving.gateway.api.context import Context
from serving.gateway.api.grpc_models import Method
from serving.gateway.api.grpc_reflection import SERVICES, reflect
from serving.gateway.net.http2 import Stream
from serving.protocol import protos

HEALTH = b"/grpc.health.v1.Health/"
_CHECKED = {"", *SERVICES, "PredictionService", "ModelService"}


def _health(context: Context, message: memoryview) -> str:
    if protos.parse(health_pb2.HealthCheckRequest, message).service not in _CHECKED:
        return "SERVICE_UNKNOWN"
    return "SERVING" if context.is_ready() else "NOT_SERVING"


async def _check_health(context: Context, stream: Stream, message: memoryview) -> Any:
    if (state := _health(context, message)) == "SERVICE_UNKNOWN":
        raise ServingError(Code.NOT_FOUND, "There is no such service.")
    return health_pb2.HealthCheckResponse(status=state)


async def _watch(
    context: Context, stream: Stream, message: memoryview
) -> AsyncGenerator[bytes, None]:
    told = None
    while True:
        last = context.clients.closing  # Read first, so that the last word is NOT_SERVING.
        if (state := _health(context, message)) != told:
            yield health_pb2.HealthCheckResponse(status=(told := state)).SerializeToString()
        if last:
            return
        await asyncio.sleep(0.2)


METHODS: dict[bytes, Method] = {HEALTH + b"Check": _check_health}
# The two versions of reflection are alike.
STREAMS = {
    HEALTH + b"Watch": _watch,
    b"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": reflect,
    b"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflect,
}
