"""TensorFlow Serving's gRPC services, as an ASGI app."""

import asyncio
from functools import lru_cache
from time import monotonic
from typing import Any

from deployments.gateway import grpc_extras
from deployments.gateway.context import Context, Headers, has_key
from deployments.gateway.http2 import Receive, Scope, Send
from serving.config import model_file
from serving.errors import Code, ServingError, invalid
from serving.protocol import addressing, framing, protos, status
from serving.protocol.addressing import ModelSpec
from serving.protocol.messages import Call, Method, Reply

_PREDICTION, _MODELS = "/tensorflow.serving.PredictionService/", "/tensorflow.serving.ModelService/"
_METHODS = {
    f"{_PREDICTION}Predict": Method.PREDICT,
    f"{_PREDICTION}Classify": Method.CLASSIFY,
    f"{_PREDICTION}Regress": Method.REGRESS,
    f"{_PREDICTION}MultiInference": Method.MULTI_INFERENCE,
}
_HEADERS = [(b"content-type", b"application/grpc")]
_headers_for = lru_cache(1024)(lambda version: [*_HEADERS, (b"x-model-version", b"%d" % version)])
# In place of a first event: no body is read before its sender's key has been checked.
_UNREAD: dict[str, Any] = {"type": "http.request", "more_body": True}
_ENCODINGS = (b"grpc-accept-encoding", b"identity,gzip,deflate")
_OK = {"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]}
_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-", b"x-real-ip", b"x-envoy-", b"l5d-")


class Grpc:
    def __init__(self, context: Context) -> None:
        self._context, self._router, listener = context, context.router, context.listener
        largest = listener.config.max_request_bytes
        self._limit = listener.channel.get("max_receive_message_length", largest)
        self._send_limit = listener.channel.get("max_send_message_length", 2**31 - 1)
        self._keyed, self._logged = bool(listener.api_keys), listener.config.access_log
        self._reading, self._max_reading = 0, max(listener.config.max_queued_bytes, 2 * self._limit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """One flat function, because each further coroutine would cost every call."""
        started, headers, router = monotonic(), dict(scope["headers"]), self._router
        method, code = _METHODS.get(scope["path"]), 0
        if scope["http_version"] != "2" or not headers.get(b"content-type", b"").startswith(
            b"application/grpc"
        ):
            return await _refuse_http(send)
        try:
            if method is None:
                if scope["path"] in grpc_extras.STREAMS:
                    return await grpc_extras.stream(
                        self._context, scope["path"], headers, receive, send
                    )
                extra, body = _HEADERS, await self._other(scope, headers, receive)
            else:
                try:
                    event = _UNREAD if self._keyed else await receive()
                    body = event.get("body", b"")
                    # With the flag for compression, the first five bytes never equal the size.
                    if len(body) - 5 == int.from_bytes(body[:5]) <= self._limit:
                        message = memoryview(body)[5:]
                    else:
                        self._context.check_key(headers)
                        message = await self._read(headers, event, receive)
                    timeout = headers.get(b"grpc-timeout")
                    deadline = started + (framing.grpc_timeout(timeout) if timeout else 1e9)
                    spec = addressing.of_request(method, message)
                except ServingError as error:
                    router.metrics.failed("", None, method, error.code)
                    raise
                call, key = Call(0, method, 0, 0.0, message), headers.get(b"x-routing-key", b"")
                try:
                    reply = await router.submit(spec, call, key, started, deadline)
                except asyncio.CancelledError:
                    # At its deadline a client resets the stream, often just before we would.
                    why = (
                        Code.DEADLINE_EXCEEDED if deadline - monotonic() < 0.05 else Code.CANCELLED
                    )
                    router.metrics.failed(router.label(spec), None, method, why)
                    raise
                if len(reply.body) > self._send_limit:
                    reply = Reply(
                        0, Code.RESOURCE_EXHAUSTED, b"The reply exceeds max_send_message_length."
                    )
                if reply.code:
                    reply = await router.recover(spec, call, key, deadline, reply)
                router.metrics.succeeded(spec.name, method, reply, monotonic() - started)
                extra, body = _headers_for(reply.version), reply.body
        except ServingError as error:
            extra, code = [*_HEADERS, _ENCODINGS, *framing.to_grpc(error)], error.code
        if self._logged or b"x-request-id" in headers:
            what = b"POST", scope["raw_path"], Code(code).name
            request_id = self._context.finish(*what, headers, scope.get("client"), started)
            extra = [*extra, (b"x-request-id", request_id)]
        try:
            await send(
                {
                    "type": "http.response.start",
                    "status": 200,
                    "headers": extra,
                    "trailers": not code,
                }
            )
            await send(
                {"type": "http.response.body", "body": b"" if code else framing.grpc_frame(body)}
            )
            if not code:
                await send(_OK)
        except OSError:
            return  # The client left.

    async def _read(self, headers: Headers, first: dict[str, Any], receive: Receive) -> memoryview:
        body = await self._read_body(first, receive)
        message, encoding = framing.grpc_message(body), headers.get(b"grpc-encoding", b"")
        if not body[0]:
            return message
        return memoryview(
            await asyncio.to_thread(framing.decompress, message, encoding, self._limit)
        )

    async def _read_body(self, event: dict[str, Any], receive: Receive) -> bytes:
        parts, size = [], 0
        try:
            while event["type"] == "http.request":
                parts.append(event.get("body", b""))
                size, self._reading = size + len(parts[-1]), self._reading + len(parts[-1])
                if size > self._limit + 5:
                    raise framing.too_large(self._limit)
                if self._reading > self._max_reading:
                    raise framing.too_many_uploads()
                if not event.get("more_body"):
                    return b"".join(parts)
                event = await receive()
            raise ServingError(Code.CANCELLED, "The client left.")
        finally:
            self._reading -= size

    async def _other(self, scope: Scope, headers: Headers, receive: Receive) -> bytes:
        path, table = scope["path"], self._router.table
        if path != grpc_extras.HEALTH_CHECK:
            self._context.check_key(headers)
        message = await self._read(headers, _UNREAD, receive)
        if path == grpc_extras.HEALTH_CHECK:
            return grpc_extras.check_health(self._context, message)
        if path == f"{_MODELS}GetModelStatus":
            request = protos.parse(protos.GetModelStatusRequest, message)
            reply = status.status_reply(table.statuses(_spec(request)))
        elif path == f"{_PREDICTION}GetModelMetadata":
            request = protos.parse(protos.GetModelMetadataRequest, message)
            if set(request.metadata_field) != {"signature_def"}:
                raise invalid('metadata_field must be ["signature_def"].')
            if not (spec := _spec(request)).name:
                raise invalid("Missing ModelSpec: model_spec.name is empty.")
            route = table.resolve_steadily(spec)
            reply = status.metadata_reply(spec.name, route.version, route.signature_defs)
        elif path == f"{_MODELS}HandleReloadConfigRequest":
            reply = await self._reload(
                scope, headers, protos.parse(protos.ReloadConfigRequest, message)
            )
        else:
            raise ServingError(Code.UNIMPLEMENTED, f"There is no method {path[:200]}.")
        return bytes(reply.SerializeToString())

    async def _reload(self, scope: Scope, headers: Headers, request: Any) -> Any:
        models, listener = model_file.from_proto(request.config), self._context.listener
        trusted = has_key(headers, [listener.admin_token])
        if not trusted and (listener.config.admin_token_file or not _is_local(scope, headers)):
            raise ServingError(
                Code.PERMISSION_DENIED,
                "A reload can load code. Start the server with --admin_token_file, and send that "
                "token as `authorization: Bearer TOKEN`.",
            )
        increases = await self._context.ask_watcher("reload", models, trusted, seconds=3600)
        reply = protos.ReloadConfigResponse(status={})
        for name in request.metric_names:
            if name in increases:
                reply.metric.add(name=name, int64_value_increase=increases[name])
        return reply


def _spec(request: Any) -> ModelSpec:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    return addressing.from_proto(request.model_spec)


def _is_local(scope: Scope, headers: Headers) -> bool:
    client = scope.get("client")  # None on the Unix socket.
    forwarded = any(name.startswith(_PROXY_HEADERS) for name in headers)
    return not forwarded and (not client or client[0] in _LOOPBACK)


async def _refuse_http(send: Send) -> None:
    await send(
        {
            "type": "http.response.start",
            "status": 415,
            "headers": [(b"content-type", b"text/plain")],
        }
    )
    await send(
        {
            "type": "http.response.body",
            "body": b"This is the gRPC port. REST is on --rest_api_port.\n",
        }
    )
