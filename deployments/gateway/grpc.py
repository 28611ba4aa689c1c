"""The gRPC port's calls: inference takes the short way, and each other service a task."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from functools import lru_cache, partial
from time import monotonic

from deployments.gateway import grpc_extras, grpc_models
from deployments.gateway.context import Context
from deployments.gateway.http2 import Fields, Stream
from serving.errors import Code, ServingError
from serving.protocol import addressing, framing
from serving.protocol.addressing import ModelSpec
from serving.protocol.messages import ABANDONED, Call, Method, Reply

_METHODS = {
    grpc_models.PREDICTION + b"Predict": Method.PREDICT,
    grpc_models.PREDICTION + b"Classify": Method.CLASSIFY,
    grpc_models.PREDICTION + b"Regress": Method.REGRESS,
    grpc_models.PREDICTION + b"MultiInference": Method.MULTI_INFERENCE,
}
_HEADERS = (b":status", b"200"), (b"content-type", b"application/grpc")
_headers_for = lru_cache(1024)(lambda version: (*_HEADERS, (b"x-model-version", b"%d" % version)))
_ENCODINGS = (b"grpc-accept-encoding", b"identity,gzip,deflate")
_OK = ((b"grpc-status", b"0"),)
_MAX_STREAMED_MESSAGE = 64 << 10


class Grpc:
    def __init__(self, context: Context) -> None:
        self._context, self._router, listener = context, context.router, context.listener
        largest = listener.config.max_request_bytes
        self.limit = listener.channel.get("max_receive_message_length", largest)
        self._send_limit = listener.channel.get("max_send_message_length", 2**31 - 1)
        self._keyed, self._logged = bool(listener.api_keys), listener.config.access_log

    def admit(self, stream: Stream) -> None:
        headers = stream.headers
        if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            stream.connection.send(
                stream, [(b":status", b"415")], b"", [(b"accept", b"application/grpc")]
            )
            return
        if self._keyed and not headers[b":path"].startswith(grpc_extras.HEALTH):
            self._context.check_key(headers)
        if headers[b":path"] in grpc_extras.STREAMS:
            stream.arrived = asyncio.Event()
            self._in_a_task(stream, self._stream(stream))

    def handle(self, stream: Stream, body: bytes) -> None:
        method = _METHODS.get(stream.headers[b":path"])
        # With the flag for compression, the first five bytes never equal the size.
        if method and len(body) - 5 == int.from_bytes(body[:5]) <= self.limit:
            self._submit(stream, method, memoryview(body)[5:])
        else:
            task = self._in_a_task(stream, self._other(stream, method, body))
            if method:
                self._router.count_if_cancelled(task, ModelSpec(""), method)

    def _submit(self, stream: Stream, method: Method, message: memoryview) -> None:
        headers, spec = stream.headers, addressing.of_request(method, message)
        timeout, key = headers.get(b"grpc-timeout"), headers.get(b"x-routing-key", b"")
        deadline = stream.started + (framing.grpc_timeout(timeout) if timeout else 1e9)
        call = Call(0, method, 0, 0.0, message)
        then = partial(self._replied, stream, spec, call, deadline)
        stream.work = self._router.submit(spec, call, key, stream.started, deadline, then)

    def _replied(
        self, stream: Stream, spec: ModelSpec, call: Call, deadline: float, reply: Reply
    ) -> None:
        if reply.code == ABANDONED:
            # At its deadline a client resets the stream, often just before we would.
            why = Code.DEADLINE_EXCEEDED if deadline - monotonic() < 0.05 else Code.CANCELLED
            self._router.metrics.failed(self._router.label(spec), None, call.method, why)
        elif reply.code or len(reply.body) > self._send_limit:
            self._in_a_task(stream, self._recover(stream, spec, call, deadline, reply))
        else:
            self._succeed(stream, spec, call, reply)

    def _succeed(self, stream: Stream, spec: ModelSpec, call: Call, reply: Reply) -> None:
        self._respond(stream, _headers_for(reply.version), framing.grpc_frame(reply.body), _OK)
        self._router.metrics.succeeded(spec.name, call.method, reply, monotonic() - stream.started)

    async def _recover(
        self, stream: Stream, spec: ModelSpec, call: Call, deadline: float, reply: Reply
    ) -> None:
        router, key = self._router, stream.headers.get(b"x-routing-key", b"")
        try:
            reply = await router.recover(spec, call, key, deadline, reply)
            if len(reply.body) > self._send_limit:
                text = b"The reply exceeds max_send_message_length."
                raise router.failure(spec, call, Reply(0, Code.RESOURCE_EXHAUSTED, text))
        except ServingError as error:
            return self._refuse(stream, error)
        self._succeed(stream, spec, call, reply)

    def fail(self, stream: Stream, error: Exception) -> None:
        """For a call that did not reach the router, which counts its own."""
        error = self._context.as_serving_error(error)
        if method := _METHODS.get(stream.headers.get(b":path", b"")):
            self._router.metrics.failed("", None, method, error.code)
        self._refuse(stream, error)

    def _refuse(self, stream: Stream, error: ServingError) -> None:
        self._respond(stream, (*_HEADERS, _ENCODINGS), b"", framing.to_grpc(error))

    def _respond(self, stream: Stream, headers: Fields, frame: bytes, trailers: Fields) -> None:
        if self._logged or b"x-request-id" in stream.headers:
            what = b"POST", stream.headers.get(b":path", b""), Code(int(trailers[0][1])).name
            client = stream.connection.transport.get_extra_info("peername")
            request_id = self._context.finish(*what, stream.headers, client, stream.started)
            headers = (*headers, (b"x-request-id", request_id))
        stream.connection.send(stream, headers, frame, trailers)

    def _in_a_task(self, stream: Stream, work: Awaitable[None]) -> asyncio.Future[None]:
        def ended(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.fail(stream, error)

        stream.work = task = asyncio.ensure_future(work)
        task.add_done_callback(ended)
        return task

    async def _other(self, stream: Stream, method: Method | None, body: bytes) -> None:
        message = await _unframe(stream, body, self.limit)
        if method:
            return self._submit(stream, method, message)
        if stream.headers[b":path"] == grpc_extras.HEALTH_CHECK:
            reply = grpc_extras.check_health(self._context, message)
        else:
            reply = await grpc_models.answer(self._context, stream, message)
        self._respond(stream, _HEADERS, framing.grpc_frame(reply.SerializeToString()), _OK)

    async def _stream(self, stream: Stream) -> None:
        answer, connection = grpc_extras.STREAMS[stream.headers[b":path"]], stream.connection
        async for message in _messages(stream):
            async for reply in answer(self._context, message):
                connection.send(stream, _HEADERS, framing.grpc_frame(reply.SerializeToString()))
                while connection.is_behind(stream):
                    await asyncio.sleep(0.005)
        self._respond(stream, _HEADERS, b"", _OK)


async def _unframe(stream: Stream, frame: bytes, limit: int) -> memoryview:
    message = framing.grpc_message(frame)
    if len(message) > limit:
        raise framing.too_large(limit)
    if not frame[0]:
        return message
    encoding = stream.headers.get(b"grpc-encoding", b"")
    return memoryview(await stream.connection.port.unpack(message, encoding, limit))


async def _messages(stream: Stream) -> AsyncIterator[memoryview]:
    assert stream.arrived
    held = bytearray()
    while stream.parts or not stream.ended:
        await stream.arrived.wait()
        stream.arrived.clear()
        held += b"".join(stream.parts)
        stream.parts.clear()
        while len(held) >= (end := 5 + int.from_bytes(held[1:5])):
            yield await _unframe(stream, bytes(held[:end]), _MAX_STREAMED_MESSAGE)
            del held[:end]
        if len(held) > _MAX_STREAMED_MESSAGE:
            raise framing.too_large(_MAX_STREAMED_MESSAGE)
