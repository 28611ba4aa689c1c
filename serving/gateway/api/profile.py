"""Runs one call several times, and says where its time goes."""

import asyncio
from statistics import median
from time import monotonic
from typing import Any

import msgspec

from serving.core.calls import Fate, Options, Reply
from serving.core.routes import ModelSpec
from serving.errors import unusable
from serving.gateway import timing
from serving.gateway.api.python import settle
from serving.gateway.data_plane import DataPlane
from serving.gateway.net.exchange import RECEIVED, Exchange
from serving.gateway.scheduler import READS_AT_ONCE
from serving.protocol.codec import Codec

_RUNS, _SECONDS = 9, 300.0


async def measure(
    plane: DataPlane, codec: type[Codec], spec: ModelSpec, body: bytes
) -> dict[str, Any]:
    async def call(profile: bool) -> tuple[Reply, float]:
        exchange = Exchange(READS_AT_ONCE, b"", b"", {}, monotonic(), RECEIVED, authorized=True)
        answered, options = (
            asyncio.Future[Reply](),
            Options(replay=True, timed=True, profile=profile),
        )
        deadline = exchange.started + _SECONDS
        plane.submit(
            exchange,
            codec,
            spec,
            memoryview(body),
            b"",
            deadline,
            lambda _, r: settle(answered, r),
            options,
        )
        reply = await answered
        if reply.fate is Fate.NOT_REPLAYED:
            raise unusable("This call writes state, so it is not run for a profile.")
        if reply.code:
            raise reply.error()
        return reply, monotonic() - exchange.started

    runs = [await call(False)]
    while len(runs) < _RUNS and sum(total for _, total in runs) < 3:
        runs.append(await call(False))
    stages, (traced, _) = [timing.stages(*each) for each in runs], await call(True)
    return {
        "version": traced.version,
        "signature": traced.signature,
        "runs": len(runs),
        "stages_ms": {
            name: median(each.get(name, 0) for each in stages) * 1e3 for name in stages[0]
        },
        "ops": msgspec.to_builtins(traced.extra.ops if traced.extra else []),
    }
