"""TensorFlow Serving's REST API, as an ASGI app."""

import asyncio
from functools import lru_cache
from time import monotonic
from typing import Any

from deployments.gateway import operations
from deployments.gateway.dispatcher import Receive
from deployments.gateway.exchange import UNREAD, Context, Headers, Scope, Send, with_version
from serving.errors import Code, ServingError, invalid
from serving.protocol import addressing, framing, json_document, status
from serving.protocol.addressing import REST_METHODS, ModelSpec
from serving.protocol.messages import Call, Reply

_JSON = (b"content-type", b"application/json")
_CORS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
# Parsing more than this, only to choose between two errors, would hold up other calls.
_MAX_SYNTAX_CHECK = 1 << 20


class Rest:
    def __init__(self, context: Context) -> None:
        self._context, self._router, config = context, context.router, context.listener.config
        self._timeout = (
            config.rest_api_timeout_in_ms / 1e3 if config.rest_api_timeout_in_ms > 0 else 1e9
        )
        self._limit, self._logged = config.max_request_bytes, config.access_log
        self._keyed = bool(context.listener.api_keys)
        self._headers = [_JSON, *(_CORS if config.rest_api_enable_cors_support else ())]
        if config.rest_api_enable_cors_support and self._keyed:
            self._headers[-1] = _CORS[-1][0], b"Content-Type, Authorization"
        self._headers_for = with_version(self._headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """One flat function, because each further coroutine would cost every call."""
        started, headers, router = monotonic(), dict(scope["headers"]), self._router
        inference = _inference(scope.get("method"), scope["raw_path"])
        try:
            if inference is None:
                code, extra, body = await self._other(scope, headers, receive, started)
            else:
                spec, method = inference
                event = UNREAD if self._keyed else await receive()
                body = event.get("body", b"")
                if (
                    "more_body" in event
                    or not 0 < len(body) <= self._limit
                    or b"content-encoding" in headers
                ):
                    body = await self._read(spec, headers, event, receive)
                    started = monotonic()
                call, deadline = Call(0, method, 0, 0.0, memoryview(body)), started + self._timeout
                key = headers.get(b"x-routing-key", b"")
                reply = await router.submit(spec, call, key, started, deadline, receive)
                if reply.code:
                    reply = await self._recover(spec, call, key, deadline, reply)
                router.metrics.succeeded(spec.name, method, reply, monotonic() - started)
                code, extra, body = 200, self._headers_for(reply.version), reply.body
        except ServingError as error:
            (code, body), extra = framing.to_http(error), self._headers
            if error.code is Code.UNAUTHENTICATED:
                kind = b"Basic" if scope["path"].startswith("/ui") else b"Bearer"
                extra = [*extra, (b"www-authenticate", kind + b' realm="tenserve"')]
        if self._logged or b"x-request-id" in headers:
            extra = extra + self._context.finish(scope, headers, str(code), started)
        try:
            await send({"type": "http.response.start", "status": code, "headers": extra})
            await send({"type": "http.response.body", "body": body})
        except OSError:
            return  # The client left.

    async def _read(
        self, spec: ModelSpec, headers: Headers, first: dict[str, Any], receive: Receive
    ) -> bytes:
        try:
            self._context.check_key(headers)
            if int(headers.get(b"content-length", 0)) > self._limit:
                raise framing.too_large(self._limit)
            body = await self._context.read_body(first, receive, self._limit)
            encoding = headers.get(b"content-encoding") or b"identity"
            if encoding.lower() == b"identity":
                return body
            return await asyncio.to_thread(framing.decompress, body, encoding, self._limit)
        except ServingError as error:
            self._router.metrics.failed(self._router.label(spec), None, None, error.code)
            raise

    async def _recover(
        self, spec: ModelSpec, call: Call, key: bytes, deadline: float, reply: Reply
    ) -> Reply:
        if reply.code == Code.NOT_FOUND and len(call.body) <= _MAX_SYNTAX_CHECK:
            try:
                json_document.parse(call.body)
            except ServingError as error:  # TensorFlow Serving reports bad JSON first.
                reply = Reply(0, error.code, error.message.encode())
        return await self._router.recover(spec, call, key, deadline, reply)

    async def _other(
        self, scope: Scope, headers: Headers, receive: Receive, started: float
    ) -> operations.Response:
        if scope["type"] != "http":
            raise invalid("WebSockets are not served.")
        path, router, spec = scope["raw_path"], self._router, ModelSpec("")
        if path[:4].lower() != b"/v1/" or scope["path"] == self._context.listener.metrics_path:
            return await operations.answer(self._context, scope, headers, receive)
        if scope["method"] == "OPTIONS":
            return 200, self._headers, _preflight(headers)
        try:
            self._context.check_key(headers)
            spec, action = addressing.parse_url(scope["method"], path)
            if action == "status":
                extra, reply = self._headers, status.status_reply(router.table.statuses(spec))
            else:
                route = router.table.resolve_steadily(spec)
                extra = self._headers_for(route.version)
                reply = status.metadata_reply(spec.name, route.version, route.signature_defs)
        except ServingError as error:
            router.metrics.failed(router.label(spec), None, None, error.code)
            raise
        router.metrics.got(spec.name, monotonic() - started)
        return 200, extra, status.to_json(reply)


@lru_cache(1024)
def _inference(http_method: str, path: bytes) -> tuple[ModelSpec, int] | None:
    try:
        spec, action = addressing.parse_url(http_method, path)
    except ServingError:
        return None
    return (spec, int(REST_METHODS[action])) if action in REST_METHODS else None


def _preflight(headers: Headers) -> bytes:
    origin = headers.get(b"origin", b"")
    if b"http://" not in origin and b"https://" not in origin:
        raise invalid("Origin header is missing in CORS preflight")
    return b"{}"
