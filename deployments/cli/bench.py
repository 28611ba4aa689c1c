"""`tenserve bench`: loads a running server over REST at rising concurrency, and names the limit."""

import asyncio
import json
import ssl
import time
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import aiohttp
import uvloop

from deployments.cli import calls, http
from serving.errors import Code, ServingError

_TIMED_EVERY = 20
_ADVICE = {
    "run": "The model's run is the limit. See `tenserve profile`, and try `replicas` or a GPU.",
    "decode": "Decoding JSON is the limit. Send gRPC or binary tensors, or add `replicas`.",
    "encode": "Encoding JSON is the limit. Call by gRPC, or ask /v2/ for binary tensors.",
    "transport": "The gateway is the limit. Try --gateways_per_node, or put more rows in a call.",
    "client": "This command's own core is the limit, so the server can do more. Run several of it.",
}


@dataclass
class Level:
    clients: int
    times: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    stages: Counter[str] = field(default_factory=Counter)  # Milliseconds, summed over a sample.
    seconds: float = 0.0
    own_cpu: float = 0.0

    def figures(self) -> dict[str, Any]:
        times = sorted(self.times) or [0.0]
        p50, p99 = (times[int(share * len(times))] * 1e3 for share in (0.5, 0.99))
        rate, errors = len(self.times) / self.seconds, self.errors.total()
        return {
            "clients": self.clients,
            "rate": rate,
            "p50_ms": p50,
            "p99_ms": p99,
            "errors": errors,
        }


def limit(lone: Level, best: Level) -> str:
    """Under load every stage waits for the slowest, so a lone call's times tell which that is."""
    if best.own_cpu > 0.85:
        return "client"
    return max(("run", "decode", "encode", "transport"), key=lambda stage: lone.stages[stage])


async def _load(args: Namespace, url: str, bodies: list[bytes], level: Level) -> None:
    key, turns = http.token(args), enumerate(cycle(bodies))
    context: ssl.SSLContext | bool = http.client_context(args.cert_file) if args.cert_file else True
    connector = aiohttp.TCPConnector(limit=0, ssl=context)
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def client() -> None:
        while (began := time.monotonic()) < started + args.seconds:
            number, body = next(turns)
            timed = {} if number % _TIMED_EVERY else {"X-Server-Timing": "1"}
            try:
                async with session.post(
                    url, data=body, headers=timed, allow_redirects=False
                ) as reply:
                    text = await reply.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                level.errors[repr(error)] += 1
                return
            if reply.status != 200:
                level.errors[text[:300].decode(errors="replace")] += 1
                continue
            level.times.append(time.monotonic() - began)
            for part in reply.headers.get("Server-Timing", "").split(", "):
                name, _, milliseconds = part.partition(";dur=")
                level.stages.update({name: float(milliseconds or 0)})

    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        started, used = time.monotonic(), time.process_time()
        await asyncio.gather(*[client() for _ in range(level.clients)])
    level.seconds = time.monotonic() - started
    level.own_cpu = (time.process_time() - used) / level.seconds


def bench(args: Namespace) -> None:
    bodies, levels = calls.bodies(args), list[Level]()
    path = f"{http.model_path(args)}:{calls.verb(args, bodies[0])}"
    http.send(args, path, bodies[0])
    print("CLIENTS    CALLS/S    P50 MS    P99 MS  ERRORS\n" * (not args.json), end="")
    for clients in sorted({min(4**n, args.clients) for n in range(7)}):
        levels.append(level := Level(clients))
        uvloop.run(_load(args, args.url.rstrip("/") + path, bodies, level))
        if not args.json:
            print(
                "{clients:7} {rate:10.0f} {p50_ms:9.2f} {p99_ms:9.2f} {errors:7}".format(
                    **level.figures()
                ),
                flush=True,
            )
        if level.errors:
            break
    stage = limit(levels[0], max(levels, key=lambda each: each.figures()["rate"]))
    found = {
        "levels": [each.figures() for each in levels],
        "limit": stage,
        "advice": _ADVICE[stage],
    }
    print(json.dumps(found, indent=2) if args.json else _ADVICE[stage])
    if errors := levels[-1].errors.most_common(1):
        raise ServingError(Code.UNAVAILABLE, f"Calls failed: {errors[0][0]}")
