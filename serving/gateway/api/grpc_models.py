"""TensorFlow Serving's RPCs about models: status, metadata and reload."""

from collections.abc import Awaitable, Callable
from typing import Any

from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError, invalid
from serving.gateway.api.context import Context
from serving.gateway.auth import is_loopback
from serving.gateway.net.http2 import Stream
from serving.protocol import protos
from serving.protocol.tfs import addressing, status

Method = Callable[[Context, Stream, memoryview], Awaitable[Any]]
PREDICTION = b"/tensorflow.serving.PredictionService/"
_MODELS = b"/tensorflow.serving.ModelService/"
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-", b"x-real-ip", b"x-envoy-", b"l5d-")


async def _status(context: Context, stream: Stream, message: memoryview) -> Any:
    spec = _spec(protos.parse(protos.GetModelStatusRequest, message))
    return status.status_reply((await context.plane.cold.table_for(spec.name)).statuses(spec))


async def _metadata(context: Context, stream: Stream, message: memoryview) -> Any:
    request = protos.parse(protos.GetModelMetadataRequest, message)
    if set(request.metadata_field) != {"signature_def"}:
        raise invalid('metadata_field must be ["signature_def"].')
    if not (spec := _spec(request)).name:
        raise invalid("Missing ModelSpec: model_spec.name is empty.")
    route = (await context.plane.cold.table_for(spec.name, True)).resolve_steadily(spec)
    return status.metadata_reply(spec.name, route.version, route.signature_defs)


def _spec(request: Any) -> ModelSpec:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    return addressing.from_proto(request.model_spec)


async def _reload(context: Context, stream: Stream, message: memoryview) -> Any:
    trusted = context.guard.is_admin(stream.headers)
    if not trusted and (context.guard.reloads_need_token or not _is_local(stream)):
        raise ServingError(
            Code.PERMISSION_DENIED,
            "A reload can load code. Send the admin token (--admin_token_file) as "
            "`authorization: Bearer TOKEN`.",
        )
    request = protos.parse(protos.ReloadConfigRequest, message)
    config = request.config.SerializeToString()
    increases = await context.ask_watcher("reload", config, trusted, seconds=3600)
    reply = protos.ReloadConfigResponse(status={})
    for name in request.metric_names:
        if name in increases:
            reply.metric.add(name=name, int64_value_increase=increases[name])
    return reply


def _is_local(stream: Stream) -> bool:
    transport = stream.connection.transport
    # A Unix socket's name is a path. A TCP peer that has already left has no name.
    on_a_path = isinstance(transport.get_extra_info("sockname"), str)
    local = on_a_path or is_loopback((transport.get_extra_info("peername") or ("",))[0])
    return local and not any(name.startswith(_PROXY_HEADERS) for name in stream.headers)


METHODS: dict[bytes, Method] = {
    _MODELS + b"GetModelStatus": _status,
    PREDICTION + b"GetModelMetadata": _metadata,
    _MODELS + b"HandleReloadConfigRequest": _reload,
}
