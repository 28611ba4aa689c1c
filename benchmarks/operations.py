"""python -m benchmarks.operations DIR [NAME ...]: start-up, swaps, size, neighbours and scaling.

DIR holds the workloads that benchmarks.servers exported.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import load
from tests.support.cluster import running_cluster
from tests.support.models import Exports, write_table
from tests.support.server import Server, until, write_config


def cpu_share(server: Server, seconds: float = 10) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def _start_and_swap(root: Path, scratch: Path) -> tuple[float, float, float]:
    """Seconds for an import of TensorFlow, a first answer and a swap."""
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import tensorflow"], check=True, capture_output=True)
    unit = time.monotonic() - started
    shutil.copytree(root / "tiny/model", scratch / "m")
    started = time.monotonic()
    with Server(scratch, "--model_name=m", "--model_base_path=m") as server:
        until(lambda: server.predict("m").status == 200)
        first = time.monotonic() - started
        time.sleep(3 + random.random())  # Any moment between two polls.
        print(f"idle: {cpu_share(server, 5):.0%} of a core, {server.memory() / 1e6:.0f} MB (PSS):")
        sizes = {p: p.memory_full_info().pss // 10**6 for p in server.processes()}
        print(*[f"{p.cmdline()[0].strip()[-12:]} {size}" for p, size in sizes.items()], sep=", ")
        shutil.copytree(scratch / "m/1", scratch / "next").rename(scratch / "m/2")
        started = time.monotonic()
        until(lambda: server.predict("m").version == 2)
        return unit, first, time.monotonic() - started


def start_and_swap(root: Path, scratch: Path) -> None:
    rounds = [_start_and_swap(root, scratch / str(number)) for number in range(5)]
    unit, first, swap = map(median, zip(*rounds, strict=True))
    print(f"Import: {unit:.1f} s. First answer: {first / unit:.2f}x. Swap: {swap / unit:.2f}x.")


def ten_times(root: Path, scratch: Path) -> None:
    base = Exports(scratch).publish(scratch / "m/1", "shapes")
    with Server(scratch, "--model_name=m", f"--model_base_path={base}") as server:
        server.wait_for("m", 1)
        replica, body = server.replicas("m", 1)[0]["pid"], scratch / "request.json"
        for clients in (64, 640):
            body.write_text('{"instances": [[1, 2, 3]]}')
            print(f"{clients} clients: {load.run(body, clients, 4, server.rest_port).rate:.0f}/s")
        for megabytes in (3, 30):
            body.write_text(
                json.dumps(
                    {
                        "signature_name": "total",
                        "inputs": [0.12345678901234567] * (megabytes * 47_619),
                    }
                )
            )
            Path(f"/proc/{replica}/clear_refs").write_text("5")
            before = _peak_megabytes(replica)
            took = load.run(body, 1, 4, server.rest_port).p50_ms / megabytes
            grew = (_peak_megabytes(replica) - before) / megabytes
            print(f"{megabytes} MB of JSON: {took:.1f} ms and {grew:.1f} MB of memory for each MB")


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def neighbour(root: Path, scratch: Path) -> None:
    heavy, body = Exports(scratch).path("heavy", 500), root / "mlp/request.json"
    (scratch / "heavy").mkdir()
    models = [
        {"name": "m", "base_path": root / "mlp/model"},
        {"name": "heavy", "base_path": scratch / "heavy"},
    ]
    with Server(
        scratch, f"--model_config_file={write_config(scratch / 'c.json', models)}"
    ) as server:
        server.wait_for("m", 1)
        os.sync()
        ratios = []
        for version in range(1, 8):
            until(lambda: set(server.states("heavy").values()) <= {"AVAILABLE", "END"})
            until(lambda: cpu_share(server, 1) < 0.2)
            quiet = load.run(body, 1, 4, server.rest_port, rate=200).p99_ms
            linked = shutil.copytree(heavy, scratch / "next", copy_function=os.link)
            linked.rename(scratch / f"heavy/{version}")
            until(lambda: "LOADING" in server.states("heavy").values())
            loading = load.run(body, 1, 4, server.rest_port, rate=200).p99_ms
            print(f"p99: {quiet:.1f} ms quiet, {loading:.1f} ms loading", server.states("heavy"))
            ratios.append(loading / quiet)
            server.wait_for("heavy", version)
    print(f"p99 while 500 MB load: {median(ratios):.1f} times quiet")


def many_models(root: Path, scratch: Path) -> None:
    entries = "".join(
        f'config {{ name: "m{i}" base_path: "{root}/tiny/model" }}' for i in range(200)
    )
    (scratch / "models.config").write_text(f"model_config_list {{ {entries} }}")
    started = time.monotonic()
    with Server(scratch, "--model_config_file=models.config") as server:
        until(lambda: server.get("/readyz").status == 200, 300)
        assert all(server.predict(f"m{i}").json() == {"predictions": [2.5]} for i in range(200))
        print(f"200 models: {time.monotonic() - started:.0f} s, {server.memory() / 1e6:.0f} MB")


def idle_poll(root: Path, scratch: Path) -> None:
    models = [
        {
            "name": f"m{i}",
            "base_path": write_table(scratch / f"{i}/1", 1),
            "model_platform": "lookup_table",
        }
        for i in range(1000)
    ]
    with Server(
        scratch, f"--model_config_file={write_config(scratch / 'c.json', models)}"
    ) as server:
        until(lambda: server.get("/readyz").status == 200, 300)
        time.sleep(5)
        print(f"1,000 idle models: {cpu_share(server):.0%} of a core")


def scaling(root: Path, scratch: Path) -> None:
    body, rates = scratch / "request.json", []
    body.write_text('{"signature_name": "wait", "instances": [0.1]}')
    model = {
        "name": "m",
        "base_path": Exports(scratch).publish(scratch / "m/1", "tool"),
        "max_concurrency": 2,
    }
    with running_cluster() as cluster:
        for _ in range(2):
            cluster.add_worker()
        for count in (1, 8):
            cluster.deploy(model | {"replicas": count})
            nodes = {each["node"] for each in cluster.wait_for_replicas("m", 1, count)}
            load.run(body, 32, 3, cluster.rest_port)
            rates.append(load.run(body, 32, 8, cluster.rest_port).rate)
    print(f"8 replicas on {len(nodes)} nodes: {rates[1] / rates[0]:.1f} times one replica")


if __name__ == "__main__":
    for benchmark in (start_and_swap, ten_times, neighbour, many_models, idle_poll, scaling):
        if benchmark.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(sys.argv[1]).resolve(), Path(folder))
