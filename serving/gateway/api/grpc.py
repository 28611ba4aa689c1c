"""The gRPC port's calls: inference goes to the data plane, and each other service gets a task."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from functools import lru_cache
from time import monotonic

from serving.core.calls import LARGE_BODY, Reply
from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError
from serving.gateway import timing
from serving.gateway.api import grpc_extras, grpc_models, open_grpc
from serving.gateway.api.context import Context
from serving.gateway.auth import no_key
from serving.gateway.net.exchange import KEYLESS_BODY_BYTES, RECEIVED
from serving.gateway.net.http2 import Stream
from serving.protocol import framing
from serving.protocol.open_inference.grpc_infer import GrpcInfer
from serving.protocol.tfs import codecs

_CODECS = {grpc_models.PREDICTION + each.operation.encode(): each for each in codecs.GRPC}
_CODECS[open_grpc.PREFIX + b"ModelInfer"] = GrpcInfer
_UNARY = grpc_models.METHODS | grpc_extras.METHODS | open_grpc.METHODS
# Each answers one message with any number of them.
_STREAMS = grpc_extras.STREAMS | {open_grpc.STREAM_INFER: open_grpc.stream_infer}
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
        if not (path in _CODECS or path in _UNARY or path in _STREAMS):
            name = path[:200].decode(errors="replace")
            raise ServingError(Code.UNIMPLEMENTED, f"There is no method {name}.")
        stream.authorized = self._guard.has_key(stream.headers)
        if not (
            stream.authorized or path.startswith(grpc_extras.HEALTH) or path in open_grpc.KEYLESS
        ):
            raise no_key()
        if path in _STREAMS:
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
        body, send, more = reply.body, stream.connection.send, self._logged(stream, reply)
        if reply.code:
            send(stream, (*_HEADERS, _ENCODINGS, *more), b"", framing.to_grpc(reply.error()))
        elif len(body) > LARGE_BODY:
            send(stream, _headers_for(reply.version) + more, len(body).to_bytes(5), _OK, body)
        else:
            send(stream, _headers_for(reply.version) + more, framing.grpc_frame(body), _OK)

    def _finish(self, stream: Stream, frame: bytes) -> None:
        stream.connection.send(stream, _HEADERS + self._logged(stream, Reply()), frame, _OK)

    def _logged(self, stream: Stream, reply: Reply) -> tuple[tuple[bytes, bytes], ...]:
        """Write the access line. Gives the headers that name it, and that the caller asked for."""
        headers: tuple[tuple[bytes, bytes], ...] = ()
        if self._log.logs_access or b"x-request-id" in stream.headers:
            headers += ((b"x-request-id", self._log.access(stream, reply.code.name, reply)),)
        if timing.ASK_HEADER in stream.headers and reply.version is not None:
            headers += ((timing.HEADER, timing.header(reply, monotonic() - stream.started)),)
        return headers

    def _in_a_task(self, stream: Stream, work: Awaitable[None]) -> None:
        def ended(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.refuse(stream, error)

        stream.work = task = asyncio.ensure_future(work)
        task.add_done_callback(ended)

    async def _unary(self, stream: Stream, body: bytes) -> None:
        message = await self._unframe(stream, body, self.limit)
        reply = await _UNARY[stream.path](self._context, stream, message)
        self._finish(stream, framing.grpc_frame(reply.SerializeToString()))

    async def _stream(self, stream: Stream) -> None:
        answer, connection = _STREAMS[stream.path], stream.connection
        async for message in self._messages(stream):
            async with aclosing(answer(self._context, stream, message)) as replies:
                async for reply in replies:
                    connection.send(stream, _HEADERS, framing.grpc_frame(reply))
                    await asyncio.sleep(0)  # It is written at the loop's next turn.
                    while connection.is_behind(stream):
                        await asyncio.sleep(0.005)
        self._finish(stream, b"")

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
        held, clients, infers = (
            bytearray(),
            self._context.clients,
            stream.path == open_grpc.STREAM_INFER,
        )
        limit = (
            self.limit
            if infers
            else _MAX_STREAMED_MESSAGE
            if stream.authorized
            else KEYLESS_BODY_BYTES
        )
        while stream.parts or stream.state is not RECEIVED:
            stream.patient = infers and not held
            clients.uploading += (waiting := len(held) * stream.authorized)
            try:
                await self._wait_for_more(stream)
            finally:
                clients.uploading -= waiting
            held += stream.take_body()
            while len(held) >= (end := 5 + int.from_bytes(held[1:5])):
                stream.patient = infers
                yield await self._unframe(stream, bytes(held[:end]), limit)
                del held[:end]
                stream.active_at = monotonic()
            if len(held) > limit + 5:
                raise framing.too_large(limit)
        if held:
            raise ServingError(Code.INTERNAL, "The call ended in the middle of a message.")

    async def _wait_for_more(self, stream: Stream) -> None:
        assert stream.arrived
        while not stream.arrived.is_set():
            if stream.patient and self._context.clients.closing:
                raise ServingError(Code.UNAVAILABLE, "The server is stopping. Open a new stream.")
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await stream.arrived.wait()
        stream.arrived.clear()
