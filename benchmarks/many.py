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
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.operations import cpu_share
from tests.support.server import Server, until

BUDGET, COLD_CALLS = 1 << 30, 700


def _cold_call(server: Server, name: str) -> float:
    started = time.monotonic()
    reply = server.predict(name)
    assert reply.json() == {"predictions": [2.5]}, reply.body
    return time.monotonic() - started


def measure(workloads: Path, scratch: Path, count: int) -> None:
    shutil.copytree(workloads / "tiny/model", scratch / "root/m")
    names = [f"m{number}" for number in range(count - 1)]
    for name in names:
        shutil.copytree(scratch / "root/m", scratch / "root" / name, copy_function=os.link)
    random.Random(0).shuffle(names)
    flags, started = (
        ("--model_root=root", "--load_on_demand", f"--max_loaded_bytes={BUDGET}"),
        time.monotonic(),
    )
    with Server(scratch, *flags) as server:
        until(lambda: server.get("/readyz").status == 200)
        ready, body = time.monotonic() - started, workloads / "tiny/request.json"
        for _ in range(3):
            _cold_call(server, "m")
        times = [_cold_call(server, name) for name in names[:COLD_CALLS]]
        memory, loaded = server.memory(), len(server.admin()["models"])
        time.sleep(6)
        idle = cpu_share(server)
        load.run(body, 1, 12, server.rest_port, rate=200)  # Until the server takes it for hot.
        quiet = load.run(body, 1, 10, server.rest_port, rate=200)
        done = threading.Event()

        def churn() -> None:
            while not done.is_set():
                _cold_call(server, names.pop())

        (thread := threading.Thread(target=churn)).start()
        churning = load.run(body, 1, 10, server.rest_port, rate=200)
        done.set()
        thread.join()
        started = time.monotonic()
        server.get("/admin/models?limit=50")
        listing = time.monotonic() - started
    print(
        f"{count} models: ready in {ready:.1f} s; {loaded} loaded in {memory / 1e6:.0f} MB; "
        f"a cold call {median(times[-300:]) * 1e3:.0f} ms; idle {idle:.0%} of a core; "
        f"a hot model's p99 {quiet.p99_ms:.1f} ms quiet and {churning.p99_ms:.1f} ms in churn; "
        f"a page of the status {listing * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    for count in map(int, sys.argv[2:] or (1000, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(sys.argv[1]).resolve(), Path(folder), count)
