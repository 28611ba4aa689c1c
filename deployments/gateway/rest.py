"""TensorFlow Serving's REST API, as an ASGI app."""

import asyncio
from functools import lru_cache
from time import monotonic

from deployments.gateway import operations
from deployments.gateway.dispatcher import Receive
from deployments.gateway.exchange import Context, Headers, Scope, Send
from serving.errors import Code, ServingError, invalid
from serving.protocol import addressing, framing, json_document, status
from serving.protocol.addressing import REST_METHODS, ModelSpec

_JSON = (b"content-type", b"application/json")
_CORS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
# Parsing more than this, only to choose between two errors, would hold up other calls.
_MAX_SYNTAX_CHECK = 1 << 20
_parse_url = lru_cache(1024)(addressing.parse_url)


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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        started, path, headers = monotonic(), scope["raw_path"], dict(scope["headers"])
        code = 200
        try:
            if path[:4].lower() != b"/v1/" or scope["path"] == self._context.listener.metrics_path:
                code, extra, body = await operations.answer(self._context, scope, headers, receive)
            else:
                body, version = await self._answer(scope["method"], path, headers, receive, started)
                extra = (
                    [*self._headers, (b"x-model-version", b"%d" % version)]
                    if version is not None
                    else [*self._headers]
                )
        except ServingError as error:
            (code, body), extra = framing.to_http(error), [*self._headers]
            if error.code is Code.UNAUTHENTICATED:
                kind = b"Basic" if path.startswith(b"/ui") else b"Bearer"
                extra.append((b"www-authenticate", kind + b' realm="tenserve"'))
        if self._logged or b"x-request-id" in headers:
            extra += self._context.finish(scope, headers, str(code), started)
        try:
            await send({"type": "http.response.start", "status": code, "headers": extra})
            await send({"type": "http.response.body", "body": body})
        except OSError:
            return  # The client left.

    async def _answer(
        self, http_method: str, path: bytes, headers: Headers, receive: Receive, started: float
    ) -> tuple[bytes, int | None]:
        router, spec = self._router, ModelSpec("")
        try:
            if http_method == "OPTIONS":
                return _preflight(headers), None
            if self._keyed:
                self._context.check_key(headers)
            spec, action = _parse_url(http_method, path)
            if http_method == "GET":
                return self._describe(spec, action, started)
            event = await receive()
            body = event.get("body")
            if not body or event.get("more_body") or len(body) > self._limit:
                if int(headers.get(b"content-length", 0)) > self._limit:
                    raise framing.too_large(self._limit)
                body = await self._context.read_body(event, receive, self._limit)
            if (encoding := headers.get(b"content-encoding")) and encoding.lower() != b"identity":
                body = await asyncio.to_thread(framing.decompress, body, encoding, self._limit)
        except ServingError as error:
            router.metrics.failed(router.label(spec), None, None, error.code)
            raise
        key, deadline = headers.get(b"x-routing-key", b""), monotonic() + self._timeout
        try:
            reply, version = await router.infer(
                spec, REST_METHODS[action], memoryview(body), key, started, deadline, receive
            )
        except ServingError as error:
            if error.code is Code.NOT_FOUND and len(body) <= _MAX_SYNTAX_CHECK:
                json_document.parse(body)  # TensorFlow Serving reports bad JSON first.
            raise
        return reply.body, version

    def _describe(self, spec: ModelSpec, action: str, started: float) -> tuple[bytes, int | None]:
        table, version = self._router.table, None
        if action == "status":
            reply = status.status_reply(table.statuses(spec))
        else:
            route = table.resolve_steadily(spec)
            reply, version = (
                status.metadata_reply(spec.name, route.version, route.signature_defs),
                route.version,
            )
        self._router.metrics.got(spec.name, monotonic() - started)
        return status.to_json(reply), version


def _preflight(headers: Headers) -> bytes:
    origin = headers.get(b"origin", b"")
    if b"http://" not in origin and b"https://" not in origin:
        raise invalid("Origin header is missing in CORS preflight")
    return b"{}"
