"""The REST port's calls: TensorFlow Serving's API, and the Open Inference Protocol."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import lru_cache
from time import monotonic

import orjson

from serving.core.calls import Reply
from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError, invalid
from serving.gateway import streams, timing
from serving.gateway.api import open_rest, operations
from serving.gateway.api.context import Context
from serving.gateway.auth import no_key
from serving.gateway.net.http1 import Request
from serving.protocol import framing
from serving.protocol.codec import Codec
from serving.protocol.open_inference import rest_infer
from serving.protocol.tfs import addressing, codecs, status
from serving.protocol.wire import Buffer

_JSON = b"content-type: application/json\r\n"
_EVENTS = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
_CORS = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-allow-methods: POST, GET\r\n"
    b"access-control-allow-headers: Content-Type%b\r\n"
)
_CODECS = {each.operation.lower(): each for each in codecs.REST}
_NO_MODEL = ModelSpec("")


class Rest:
    def __init__(self, context: Context) -> None:
        self._context, self._plane, self._guard = context, context.plane, context.guard
        listener, self._log = context.listener, context.log
        timeout = listener.rest_api_timeout_in_ms
        self._timeout, self._limit = (
            timeout / 1e3 if timeout > 0 else 1e9,
            listener.max_request_bytes,
        )
        self._headers = _JSON
        if listener.rest_api_enable_cors_support:
            self._headers += _CORS % (b", Authorization" * self._guard.needs_keys)

    def admit(self, request: Request) -> None:
        headers, guard = request.headers, self._guard
        from_a_page = b"origin" in headers or b"sec-fetch-site" in headers
        if from_a_page or not guard.is_own_host(headers.get(b"host", b"")):
            guard.check_browser(request.method, request.path, headers)
        request.authorized = guard.has_key(headers)
        if not request.authorized and request.method not in (b"GET", b"HEAD", b"OPTIONS"):
            raise no_key()
        if int(headers.get(b"content-length", 0)) > self._limit:
            raise framing.too_large(self._limit)

    def handle(self, request: Request) -> None:
        if inference := _inference(request.method, request.path):
            encoding = request.headers.get(b"content-encoding", b"")
            deadline, body = request.started + self._timeout, memoryview(request.body)
            self._plane.submit(request, *inference, body, encoding, deadline, self._answer)
        elif inference := open_rest.inference(request.method, request.path):
            if inference[0].streams or b"content-encoding" in request.headers:
                request.work = asyncio.create_task(self._infer_in_steps(request, *inference))
            else:
                self._infer(request, *inference, request.body)
        elif open_rest.is_own(request.path) and request.method != b"OPTIONS":
            request.work = asyncio.create_task(self._describe_open(request))
        elif not self._is_api(request):
            request.work = asyncio.create_task(self._operate(request))
        elif request.method == b"OPTIONS":
            self._preflight(request)
        else:
            request.work = asyncio.create_task(self._describe(request))

    def refuse(self, request: Request, error: ServingError) -> None:
        if not self._is_api(request):
            return self._answer(request, Reply.of_error(error))
        find = open_rest.inference if open_rest.is_own(request.path) else _inference
        inference = request.authorized and find(request.method, request.path)
        codec, spec = inference or (None, _NO_MODEL)
        self._answer(request, self._plane.refuse(codec, spec, error))

    def _is_api(self, request: Request) -> bool:
        path = request.path.partition(b"?")[0]
        is_api = path[:4].lower() == b"/v1/" or open_rest.is_own(path)
        return is_api and path != self._context.listener.metrics_path.encode()

    def _answer(self, request: Request, reply: Reply) -> None:
        headers = self._headers
        if not reply.code:
            if reply.version is not None:
                headers = b"%bx-model-version: %d\r\n" % (headers, reply.version)
            return self._respond(request, 200, headers, reply.body, reply)
        if reply.code is Code.UNAUTHENTICATED:
            kind = b"Basic" if request.path.startswith(b"/ui") else b"Bearer"
            headers += b'www-authenticate: %b realm="tenserve"\r\n' % kind
        code, body = framing.to_http(reply.error())
        self._respond(request, code, headers, body, reply)

    def _infer(self, request: Request, codec: type[Codec], spec: ModelSpec, body: bytes) -> None:
        try:
            packed = open_rest.packed(request, body)
        except ServingError as error:
            return self.refuse(request, error)
        deadline = request.started + self._timeout
        self._plane.submit(request, codec, spec, packed, b"", deadline, self._answer_infer)

    def _answer_infer(self, request: Request, reply: Reply) -> None:
        if reply.code:
            return self._answer(request, reply)
        size, body = rest_infer.unpack(reply.body)
        headers = b"%bx-model-version: %d\r\n" % (self._headers, reply.version or 0)
        if size < len(body) or b'"binary_data_size":0}' in reply.body:
            headers = headers.replace(_JSON, b"content-type: application/octet-stream\r\n")
            headers += b"%b: %d\r\n" % (rest_infer.LENGTH_HEADER, size)
        self._respond(request, 200, headers, body, reply)

    async def _infer_in_steps(self, request: Request, codec: type[Codec], spec: ModelSpec) -> None:
        """For a body that must be unpacked first, or a reply that is a stream."""
        body, encoding = request.body, request.headers.get(b"content-encoding", b"").strip()
        try:
            if encoding.lower() not in (b"", b"identity"):
                body = await self._context.clients.unpack(body, encoding, self._limit)
            if not codec.streams:
                return self._infer(request, codec, spec, body)
            packed = open_rest.packed(request, body)
        except Exception as error:
            return self.refuse(request, self._log.as_serving_error(error))
        replies = streams.replies(
            self._plane, request, codec, spec, packed, seconds_each=self._timeout
        )
        async with aclosing(replies):
            await self._send_events(request, replies)

    async def _send_events(self, request: Request, replies: AsyncIterator[Reply]) -> None:
        """An error before the first result has its own status. A later one is an event."""
        connection, begun = request.connection, False
        headers = self._headers.replace(_JSON, _EVENTS)
        async for reply in replies:
            if reply.code and not begun:
                return self._answer(request, reply)
            if not begun:
                headers += b"x-model-version: %d\r\n" % (reply.version or 0) + self._logged(
                    request, 200, reply
                )
            error = reply.code and b"event: error\ndata: %b\n\n" % framing.to_http(reply.error())[1]
            connection.send_part(request, headers, error or reply.body)
            begun = True
            while connection.unsent:
                await asyncio.sleep(0.005)
        connection.end_parts(request, headers)

    async def _describe_open(self, request: Request) -> None:
        try:
            code, document = await open_rest.describe(self._context, request)
        except Exception as error:
            return self._answer(request, Reply.of_error(self._log.as_serving_error(error)))
        self._respond(request, code, self._headers, orjson.dumps(document))

    def _logged(self, request: Request, code: int, reply: Reply | None) -> bytes:
        """Write the access line. Gives the headers that name it, and that the caller asked for."""
        headers = b""
        if self._log.logs_access or b"x-request-id" in request.headers:
            headers = b"x-request-id: %b\r\n" % self._log.access(request, str(code), reply)
        if timing.ASK_HEADER in request.headers and reply and reply.version is not None:
            headers += b"%b: %b\r\n" % (
                timing.HEADER,
                timing.header(reply, monotonic() - request.started),
            )
        return headers

    def _respond(
        self, request: Request, code: int, headers: bytes, body: Buffer, reply: Reply | None = None
    ) -> None:
        request.connection.respond(
            request, code, headers + self._logged(request, code, reply), body
        )

    async def _operate(self, request: Request) -> None:
        try:
            response = await operations.answer(self._context, request)
        except Exception as error:
            return self._answer(request, Reply.of_error(self._log.as_serving_error(error)))
        self._respond(request, *response)

    def _preflight(self, request: Request) -> None:
        origin, reply = request.headers.get(b"origin", b""), Reply(body=b"{}")
        if b"http://" not in origin and b"https://" not in origin:
            reply = Reply.of_error(invalid("Origin header is missing in CORS preflight"))
        self._answer(request, reply)

    async def _describe(self, request: Request) -> None:
        spec = _NO_MODEL
        try:
            if not request.authorized:
                raise no_key()
            path = request.path.partition(b"?")[0]
            spec, action = addressing.parse_url(request.method.decode(), path)
            table = await self._plane.cold.table_for(spec.name, action != "status")
            if action == "status":
                reply = Reply(body=status.to_json(status.status_reply(table.statuses(spec))))
            else:
                route = table.resolve_steadily(spec)
                found = status.metadata_reply(spec.name, route.version, route.signature_defs)
                reply = Reply(body=status.to_json(found), version=route.version)
        except Exception as error:
            return self._answer(request, self._plane.refuse(None, spec, error))
        self._plane.described(request, spec)
        self._answer(request, reply)


@lru_cache(256)
def _inference(http_method: bytes, target: bytes) -> tuple[type[Codec], ModelSpec] | None:
    try:
        spec, action = addressing.parse_url(http_method.decode(), target.partition(b"?")[0])
    except ServingError:
        return None
    return (_CODECS[action], spec) if action in _CODECS else None
