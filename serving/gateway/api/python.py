"""Calls from Python programs on the same cluster. Ray's own token has authorized them."""

import asyncio
from time import monotonic

from serving.core.calls import Reply
from serving.core.routes import ModelSpec
from serving.gateway.data_plane import DataPlane
from serving.gateway.net.exchange import RECEIVED, Exchange
from serving.gateway.scheduler import READS_AT_ONCE
from serving.protocol.tfs.codecs import GrpcPredict


async def predict(plane: DataPlane, spec: ModelSpec, request: bytes, seconds: float) -> Reply:
    """`request` is a PredictRequest."""
    now, answered = monotonic(), asyncio.Future[Reply]()
    exchange = Exchange(READS_AT_ONCE, b"", b"", {}, now, RECEIVED, authorized=True)

    def answer(_: Exchange, reply: Reply) -> None:
        if not answered.done():
            answered.set_result(reply)

    plane.submit(exchange, GrpcPredict, spec, memoryview(request), b"", now + seconds, answer)
    try:
        return await answered
    finally:
        if exchange.work:
            exchange.work.cancel()
