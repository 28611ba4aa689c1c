"""A call with several replies. Each further one is asked of the replica that gave the first."""

import asyncio
from collections.abc import AsyncGenerator
from time import monotonic

from serving.core.calls import Reply
from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError
from serving.gateway.data_plane import DataPlane
from serving.gateway.net.exchange import RECEIVED, Exchange
from serving.gateway.pinned import OpenStream
from serving.protocol.codec import Codec


async def replies(
    plane: DataPlane,
    exchange: Exchange,
    codec: type[Codec],
    spec: ModelSpec | None,
    body: memoryview,
    encoding: bytes = b"",
    deadline: float = 1e18,
    seconds_each: float = 1e9,
) -> AsyncGenerator[Reply, None]:
    """The next is not made until this one has been taken. Close it, to end the stream early."""
    own = Exchange(exchange.connection, b"", b"", exchange.headers, monotonic(), RECEIVED)
    own.authorized, waiting = exchange.authorized, asyncio.Future[Reply]()
    stream: OpenStream | None = None

    def answer(_: object, reply: Reply) -> None:
        nonlocal stream
        if not waiting.done():
            stream = stream or (reply.stream and reply.stream.claim())
            waiting.set_result(reply)

    def limit() -> float:
        return min(deadline, monotonic() + seconds_each)

    plane.submit(own, codec, spec, body, encoding, limit(), answer)
    inference, last = own.work, Reply.of_error(ServingError(Code.CANCELLED, "The client left."))
    try:
        reply = await waiting
        while stream and reply.extra and reply.extra.ticket:
            yield reply
            waiting = asyncio.Future()
            stream.pull(limit(), answer)
            reply = await waiting
        last = reply
        if reply.code or reply.body:
            yield reply
    finally:
        if stream:
            stream.close()
            plane.count(inference, stream.ending(last))
        elif inference:
            inference.cancel()
