"""The gRPC port's calls: inference goes to the data plane, and each other service gets a task."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from functools import lru_cache

from serving.core.calls import Reply
from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError
from serving.gateway.api import grpc_extras, grpc_models
from serving.gateway.api.context import Context
from serving.gateway.auth import no_key
from serving.gateway.net.exchange import KEYLESS_BODY_BYTES, RECEIVED
from serving.gateway.net.http2 import Fields, Stream
from serving.protocol import framing
from serving.protocol.tfs import codecs

_CODECS = {grpc_models.PREDICTION + each.operation.encode(): each for each in codecs.GRPC}
_UNARY = grpc_models.METHODS | grpc_extras.METHODS
_HEADERS = (b":status", b"200"), (b"content-type", b"application/grpc")
_headers_for = lru_cache(1024)(lambda version: (*_HEADERS, (b"x-model-version", b"%d" % version)))
_ENCODINGS = (b"grpc-accept-encoding", b"identity,gzip,deflate")
_OK = ((b"grpc-status", b"0"),)
_MAX_STREAMED_MESSAGE = 64 << 10


class _NotGrpc(Exception):
    pass


class Grpc:
    def __init__(self, context: Context) -> None:
        self._context, self._plane, self._guard = context, context.plane, context.guard
        listener, self._log = context.listener, context.log
        self.limit = listener.channel.get("max_receive_message_length", listener.max_request_bytes)

    def admit(self, stream: Stream) -> None:
        path = stream.path
        if not stream.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            raise _NotGrpc
        if not (path in _CODECS or path in _UNARY or path in grpc_extras.STREAMS):
            name = path[:200].decode(errors="replace")
            raise ServingError(Code.UNIMPLEMENTED, f"There is no method {name}.")
        stream.authorized = self._guard.has_key(stream.headers)
        if not (stream.authorized or path.startswith(grpc_extras.HEALTH)):
            raise no_key()
        if path in grpc_extras.STREAMS:
            stream.arrived = asyncio.Event()
            self._in_a_task(stream, self._stream(stream))

    def handle(self, stream: Stream, body: bytes) -> None:
        if not (codec := _CODECS.get(stream.path)):
            return self._in_a_task(stream, self._unary(stream, body))
        headers, message = stream.headers, framing.grpc_message(body, self.limit)
        timeout = headers.get(b"grpc-timeout")
        deadline = stream.started + (framing.grpc_timeout(timeout) if timeout else 1e9)
        encoding = headers.get(b"grpc-encoding", b"none") if body[0] else b""
        self._plane.submit(stream, codec, None, message, encoding, deadline, self._answer)

    def refuse(self, stream: Stream, error: Exception) -> None:
        if isinstance(error, _NotGrpc):
            accepted = [(b"accept", b"application/grpc")]
            stream.connection.send(stream, [(b":status", b"415")], b"", accepted)
        elif codec := _CODECS.get(stream.path):
            self._answer(stream, self._plane.refuse(codec, ModelSpec(""), error))
        else:
            self._answer(stream, Reply.of_error(self._log.as_serving_error(error)))

    def _answer(self, stream: Stream, reply: Reply) -> None:
        if reply.code:
            self._respond(stream, (*_HEADERS, _ENCODINGS), b"", framing.to_grpc(reply.error()))
        else:
            self._respond(stream, _headers_for(reply.version), framing.grpc_frame(reply.body), _OK)

    def _respond(self, stream: Stream, headers: Fields, frame: bytes, trailers: Fields) -> None:
        if self._log.logs_access or b"x-request-id" in stream.headers:
            request_id = self._log.access(stream, Code(int(trailers[0][1])).name)
            headers = (*headers, (b"x-request-id", request_id))
        stream.connection.send(stream, headers, frame, trailers)

    def _in_a_task(self, stream: Stream, work: Awaitable[None]) -> None:
        def ended(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.refuse(stream, error)

        stream.work = task = asyncio.ensure_future(work)
        task.add_done_callback(ended)

    async def _unary(self, stream: Stream, body: bytes) -> None:
        message = await self._unframe(stream, body, self.limit)
        reply = await _UNARY[stream.path](self._context, stream, message)
        self._respond(stream, _HEADERS, framing.grpc_frame(reply.SerializeToString()), _OK)

    async def _stream(self, stream: Stream) -> None:
        answer, connection = grpc_extras.STREAMS[stream.path], stream.connection
        async for message in self._messages(stream):
            async for reply in answer(self._context, message):
                connection.send(stream, _HEADERS, framing.grpc_frame(reply.SerializeToString()))
                while connection.is_behind(stream):
                    await asyncio.sleep(0.005)
        self._respond(stream, _HEADERS, b"", _OK)

    async def _unframe(self, stream: Stream, frame: bytes, limit: int) -> memoryview:
        limit = limit if stream.authorized else KEYLESS_BODY_BYTES
        message = framing.grpc_message(frame, limit)
        if not frame[0]:
            return message
        encoding = stream.headers.get(b"grpc-encoding", b"")
        if limit <= _MAX_STREAMED_MESSAGE:
            return memoryview(framing.decompress(message, encoding, limit))
        return memoryview(await self._context.clients.unpack(message, encoding, limit))

    async def _messages(self, stream: Stream) -> AsyncIterator[memoryview]:
        assert stream.arrived
        held = bytearray()
        while stream.parts or stream.state is not RECEIVED:
            await stream.arrived.wait()
            stream.arrived.clear()
            held += stream.take_body()
            while len(held) >= (end := 5 + int.from_bytes(held[1:5])):
                yield await self._unframe(stream, bytes(held[:end]), _MAX_STREAMED_MESSAGE)
                del held[:end]
            if len(held) > (
                limit := _MAX_STREAMED_MESSAGE if stream.authorized else KEYLESS_BODY_BYTES
            ):
                raise framing.too_large(limit)
