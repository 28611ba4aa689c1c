"""python -m benchmarks.many DIR [COUNT ...]: tiny SavedModels under one root, loaded on demand.

DIR holds the workloads that benchmarks.servers exported.
"""

import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.operations import cpu_share
from tests.support.models import Exports
from tests.support.server import Server, until

FLAGS = "--model_root=root", "--load_on_demand", f"--max_loaded_bytes={1 << 30}"
COLD_CALLS = 700


def _cold_call(server: Server, name: str) -> float:
    started = time.monotonic()
    reply = server.predict(name)
    assert reply.json() == {"predictions": [2.5]}, reply.body
    return time.monotonic() - started


def _quiet_and_in_churn(server: Server, body: Path, cold: Iterator[str]) -> tuple[float, float]:
    """The hot model's p99, in milliseconds."""
    done = threading.Event()

    def churn() -> None:
        while not done.is_set():
            _cold_call(server, next(cold))

    time.sleep(6)  # Until the last churn's unloads and their clean-up are over.
    quiet = load.run(body, 1, 8, server.rest_port, rate=200)
    (thread := threading.Thread(target=churn)).start()
    churning = load.run(body, 1, 8, server.rest_port, rate=200)
    done.set()
    thread.join()
    return quiet.p99_ms, churning.p99_ms


def measure(workloads: Path, scratch: Path, count: int) -> None:
    shutil.copytree(workloads / "tiny/model", scratch / "root/m")
    names = [f"m{number}" for number in range(count - 1)]
    for name in names:
        shutil.copytree(scratch / "root/m", scratch / "root" / name, copy_function=os.link)
    random.Random(0).shuffle(names)
    started = time.monotonic()
    with Server(scratch, *FLAGS) as server:
        until(lambda: server.get("/readyz").status == 200)
        ready, body = time.monotonic() - started, workloads / "tiny/request.json"
        for _ in range(3):
            _cold_call(server, "m")
        times = [_cold_call(server, name) for name in names[:COLD_CALLS]]
        memory, loaded = server.memory(), len(server.admin()["models"])
        time.sleep(6)
        idle = cpu_share(server)
        load.run(body, 1, 12, server.rest_port, rate=200)  # Until the server takes it for hot.
        cold = cycle(reversed(names))
        rounds = [_quiet_and_in_churn(server, body, cold) for _ in range(5)]
        quiet, churning = map(median, zip(*rounds, strict=True))
        started = time.monotonic()
        server.get("/admin/models?limit=50")
        listing = time.monotonic() - started
    print(
        f"{count} models: ready in {ready:.1f} s; {loaded} loaded in {memory / 1e6:.0f} MB; "
        f"a cold call {median(times[-300:]) * 1e3:.0f} ms; idle {idle:.0%} of a core; "
        f"a hot model's p99 {quiet:.2f} ms quiet and {churning:.2f} ms in churn; "
        f"a page of the status {listing * 1e3:.0f} ms"
    )


def zipf(scratch: Path, count: int = 1000, seconds: float = 60) -> None:
    """Eight clients call models of very unequal popularity, while new versions are published."""
    exports, root, newest = Exports(scratch), scratch / "root", dict.fromkeys(range(count), 1)
    versions = {number: exports.path("affine", number) for number in (1, 2, 3)}  # x + number
    for model in newest:
        shutil.copytree(versions[1], root / f"m{model}/1", copy_function=os.link)
    weights = [rank**-1.2 for rank in range(1, count + 1)]

    def call(seed: int) -> Counter[str]:
        chooser, seen = random.Random(seed), Counter[str]()
        while time.monotonic() < end:
            (model,) = chooser.choices(range(count), weights)
            reply = server.predict(f"m{model}")
            if reply.status != 200:
                seen["failed"] += 1
            else:
                right = reply.json() == {"predictions": [1 + reply.version]}
                seen["right" if right and reply.version <= newest[model] else "wrong"] += 1
        return seen

    with Server(scratch, *FLAGS) as server, ThreadPoolExecutor(8) as threads:
        until(lambda: server.get("/readyz").status == 200)
        end, chooser = time.monotonic() + seconds, random.Random(0)
        clients = threads.map(call, range(8))
        while time.monotonic() < end:
            if newest[model := chooser.choices(range(count), weights)[0]] < max(versions):
                newest[model] += 1
                exports.publish(root / f"m{model}/{newest[model]}", "affine", newest[model])
            time.sleep(0.3)
        outcomes, log = sum(clients, Counter[str]()), server.log()
    print(
        f"Zipf: {outcomes['right']} right, {outcomes['wrong']} wrong, {outcomes['failed']} failed; "
        f"{sum(newest.values()) - count} published, {log.count(': available')} loaded, "
        f"{log.count(': unloaded')} unloaded"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        zipf(Path(folder))
    for count in map(int, sys.argv[2:] or (1000, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(sys.argv[1]).resolve(), Path(folder), count)
