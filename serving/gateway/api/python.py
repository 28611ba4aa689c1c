"""Calls from models, and from Python programs on the cluster. Both are inside Ray's own guard."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic

from serving.core.calls import Call, Reply
from serving.errors import ServingError, unusable
from serving.gateway.data_plane import DataPlane
from serving.gateway.net.exchange import RECEIVED, Exchange
from serving.gateway.scheduler import READS_AT_ONCE
from serving.protocol.tfs.codecs import GrpcPredict


def submit(plane: DataPlane, call: Call, then: Callable[[Reply], None]) -> Callable[[], object]:
    """For a PredictRequest. Returns what cancels it."""
    now, chain = monotonic(), call.options.chain if call.options else ()
    headers = (
        {b"traceparent": call.options.trace.encode()} if call.options and call.options.trace else {}
    )
    exchange = Exchange(READS_AT_ONCE, b"", b"", headers, now, RECEIVED, authorized=True)
    try:
        if (spec := GrpcPredict.find_model(call.body)).name in chain:
            raise unusable(f"Models call each other in a cycle: {' > '.join([*chain, spec.name])}.")
    except ServingError as error:
        then(Reply.of_error(error))
    else:
        deadline = now + call.seconds_left
        plane.submit(
            exchange,
            GrpcPredict,
            spec,
            call.body,
            b"",
            deadline,
            lambda _, reply: then(reply),
            call.options,
        )
    return lambda: exchange.work and exchange.work.cancel()


def settle(future: asyncio.Future[Reply], reply: Reply) -> None:
    if not future.done():  # Its caller may have left.
        future.set_result(reply)


async def predict(plane: DataPlane, request: bytes, seconds: float) -> Reply:
    answered = asyncio.Future[Reply]()
    call = Call("", memoryview(request), seconds_left=seconds)
    cancel = submit(plane, call, partial(settle, answered))
    try:
        return await answered
    finally:
        cancel()
