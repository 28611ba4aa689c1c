"""TensorFlow Serving's RPCs about models: status, metadata and reload."""

from typing import Any

from deployments.gateway.context import Context, has_key
from deployments.gateway.http2 import Stream
from serving.config import model_file
from serving.errors import Code, ServingError, invalid
from serving.protocol import addressing, protos, status
from serving.protocol.addressing import ModelSpec

PREDICTION, _MODELS = (
    b"/tensorflow.serving.PredictionService/",
    b"/tensorflow.serving.ModelService/",
)
_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-", b"x-real-ip", b"x-envoy-", b"l5d-")


async def answer(context: Context, stream: Stream, message: memoryview) -> Any:
    path, table = stream.headers[b":path"], context.router.table
    if path == _MODELS + b"GetModelStatus":
        request = protos.parse(protos.GetModelStatusRequest, message)
        return status.status_reply(table.statuses(_spec(request)))
    if path == PREDICTION + b"GetModelMetadata":
        request = protos.parse(protos.GetModelMetadataRequest, message)
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid('metadata_field must be ["signature_def"].')
        if not (spec := _spec(request)).name:
            raise invalid("Missing ModelSpec: model_spec.name is empty.")
        route = table.resolve_steadily(spec)
        return status.metadata_reply(spec.name, route.version, route.signature_defs)
    if path == _MODELS + b"HandleReloadConfigRequest":
        return await _reload(context, stream, protos.parse(protos.ReloadConfigRequest, message))
    name = path[:200].decode(errors="replace")
    raise ServingError(Code.UNIMPLEMENTED, f"There is no method {name}.")


def _spec(request: Any) -> ModelSpec:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    return addressing.from_proto(request.model_spec)


async def _reload(context: Context, stream: Stream, request: Any) -> Any:
    models, listener = model_file.from_proto(request.config), context.listener
    trusted = has_key(stream.headers, [listener.admin_token])
    if not trusted and (listener.config.admin_token_file or not _is_local(stream)):
        raise ServingError(
            Code.PERMISSION_DENIED,
            "A reload can load code. Send the admin token (--admin_token_file) as "
            "`authorization: Bearer TOKEN`.",
        )
    increases = await context.ask_watcher("reload", models, trusted, seconds=3600)
    reply = protos.ReloadConfigResponse(status={})
    for name in request.metric_names:
        if name in increases:
            reply.metric.add(name=name, int64_value_increase=increases[name])
    return reply


def _is_local(stream: Stream) -> bool:
    transport = stream.connection.transport
    # A Unix socket's name is a path. A TCP peer that has already left has no name.
    on_a_path = isinstance(transport.get_extra_info("sockname"), str)
    local = on_a_path or (transport.get_extra_info("peername") or ("",))[0] in _LOOPBACK
    return local and not any(name.startswith(_PROXY_HEADERS) for name in stream.headers)
