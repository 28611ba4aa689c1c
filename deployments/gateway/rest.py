"""TensorFlow Serving's REST API."""

import asyncio
from collections.abc import Awaitable
from functools import lru_cache, partial
from time import monotonic

from deployments.gateway import operations
from deployments.gateway.context import Context
from deployments.gateway.http1 import Request
from deployments.gateway.operations import Response
from deployments.gateway.port import Work
from serving.errors import Code, ServingError, invalid
from serving.protocol import addressing, framing, json_document, status
from serving.protocol.addressing import REST_METHODS, ModelSpec
from serving.protocol.messages import ABANDONED, TIMED_OUT, Call, Reply

_JSON = b"content-type: application/json\r\n"
_CORS = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-allow-methods: POST, GET\r\n"
    b"access-control-allow-headers: Content-Type%b\r\n"
)
# Parsing more than this, only to choose between two errors, would hold up other calls.
_MAX_SYNTAX_CHECK = 1 << 20


class Rest:
    def __init__(self, context: Context) -> None:
        self._context, self._router, config = context, context.router, context.listener.config
        self._timeout = (
            config.rest_api_timeout_in_ms / 1e3 if config.rest_api_timeout_in_ms > 0 else 1e9
        )
        self._limit, self._logged = config.max_request_bytes, config.access_log
        self._keyed, self._headers = bool(context.listener.api_keys), _JSON
        if config.rest_api_enable_cors_support:
            self._headers += _CORS % (b", Authorization" * self._keyed)

    def admit(self, request: Request) -> None:
        if self._keyed and request.method not in (b"GET", b"HEAD", b"OPTIONS"):
            self._context.check_key(request.headers)
        if int(request.headers.get(b"content-length", 0)) > self._limit:
            raise framing.too_large(self._limit)

    def handle(self, request: Request) -> Work:
        inference = _inference(request.method, request.target)
        if not inference or request.error:
            return self._in_a_task(request, self._other(request))
        if b"content-encoding" in request.headers:
            task = asyncio.create_task(self._unpack(request, *inference))
            self._router.count_if_cancelled(task, *inference)
            return task
        return self._submit(request, inference[0], inference[1], request.body)

    async def _unpack(self, request: Request, spec: ModelSpec, method: int) -> None:
        body, encoding = request.body, request.headers[b"content-encoding"].strip()
        try:
            if encoding.lower() not in (b"", b"identity"):
                unpacking = request.connection.port.unpack(body, encoding, self._limit)
                body = await asyncio.wait_for(unpacking, self._timeout)
        except Exception as error:
            late = ServingError(Code.DEADLINE_EXCEEDED, TIMED_OUT.decode())
            failure = late if type(error) is TimeoutError else self._context.as_serving_error(error)
            self._router.metrics.failed(self._router.label(spec), None, method, failure.code)
            return self._respond(request, *self._failure(request, failure))
        request.connection.work = self._submit(request, spec, method, body)

    def _submit(self, request: Request, spec: ModelSpec, method: int, body: bytes) -> Work:
        call, started = Call(0, method, 0, 0.0, memoryview(body)), request.started
        key = request.headers.get(b"x-routing-key", b"")
        then = partial(self._replied, request, spec, call)
        return self._router.submit(spec, call, key, started, started + self._timeout, then)

    def _replied(self, request: Request, spec: ModelSpec, call: Call, reply: Reply) -> None:
        if reply.code == ABANDONED:
            self._router.metrics.failed(self._router.label(spec), None, call.method, Code.CANCELLED)
        elif reply.code:
            request.connection.work = self._in_a_task(
                request, self._recover(request, spec, call, reply)
            )
        else:
            self._respond(request, *self._success(request, spec, call, reply))

    def _success(self, request: Request, spec: ModelSpec, call: Call, reply: Reply) -> Response:
        self._router.metrics.succeeded(spec.name, call.method, reply, monotonic() - request.started)
        return 200, b"%bx-model-version: %d\r\n" % (self._headers, reply.version or 0), reply.body

    def _respond(self, request: Request, code: int, headers: bytes, body: bytes) -> None:
        if self._logged or b"x-request-id" in request.headers:
            client = request.connection.transport.get_extra_info("peername")
            what = request.method, request.target.partition(b"?")[0], str(code)
            headers += b"x-request-id: %b\r\n" % self._context.finish(
                *what, request.headers, client, request.started
            )
        request.connection.respond(request, code, headers, body)

    def _in_a_task(self, request: Request, work: Awaitable[Response]) -> asyncio.Future[None]:
        async def respond() -> None:
            try:
                response = await work
            except Exception as error:
                response = self._failure(request, self._context.as_serving_error(error))
            self._respond(request, *response)

        return asyncio.create_task(respond())

    def _failure(self, request: Request, error: ServingError) -> Response:
        (code, body), headers = framing.to_http(error), self._headers
        if error.code is Code.UNAUTHENTICATED:
            kind = b"Basic" if request.target.startswith(b"/ui") else b"Bearer"
            headers += b'www-authenticate: %b realm="tenserve"\r\n' % kind
        return code, headers, body

    async def _recover(
        self, request: Request, spec: ModelSpec, call: Call, reply: Reply
    ) -> Response:
        if reply.code == Code.NOT_FOUND and len(call.body) <= _MAX_SYNTAX_CHECK:
            try:
                json_document.parse(call.body)
            except ServingError as error:  # TensorFlow Serving reports bad JSON first.
                reply = Reply(0, error.code, error.message.encode())
        key, deadline = request.headers.get(b"x-routing-key", b""), request.started + self._timeout
        return self._success(
            request, spec, call, await self._router.recover(spec, call, key, deadline, reply)
        )

    async def _other(self, request: Request) -> Response:
        path, router, spec = request.target.partition(b"?")[0], self._router, ModelSpec("")
        if path[:4].lower() != b"/v1/" or path == self._context.listener.metrics_path.encode():
            if request.error:
                raise request.error
            return await operations.answer(self._context, request)
        if request.method == b"OPTIONS":
            return 200, self._headers, _preflight(request)
        try:
            self._context.check_key(request.headers)
            spec, action = addressing.parse_url(request.method.decode(), path)
            if request.error:
                raise request.error
            return self._describe(request, spec, action)
        except ServingError as error:
            router.metrics.failed(router.label(spec), None, None, error.code)
            raise

    def _describe(self, request: Request, spec: ModelSpec, action: str) -> Response:
        table, headers = self._router.table, self._headers
        if action == "status":
            reply = status.status_reply(table.statuses(spec))
        else:
            route = table.resolve_steadily(spec)
            headers += b"x-model-version: %d\r\n" % route.version
            reply = status.metadata_reply(spec.name, route.version, route.signature_defs)
        self._router.metrics.got(spec.name, monotonic() - request.started)
        return 200, headers, status.to_json(reply)


@lru_cache(256)
def _inference(http_method: bytes, target: bytes) -> tuple[ModelSpec, int] | None:
    try:
        spec, action = addressing.parse_url(http_method.decode(), target.partition(b"?")[0])
    except ServingError:
        return None
    return (spec, int(REST_METHODS[action])) if action in REST_METHODS else None


def _preflight(request: Request) -> bytes:
    origin = request.headers.get(b"origin", b"")
    if b"http://" not in origin and b"https://" not in origin:
        raise invalid("Origin header is missing in CORS preflight")
    return b"{}"
