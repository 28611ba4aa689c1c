"""python -m benchmarks.servers DIR: tenserve beside other servers, and beside the bare model."""

import argparse
import fnmatch
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks import compare, load
from serving.loaders.base import LoadOptions, find_loader
from serving.protocol.tfs import grpc_predict

WORKLOADS = compare.WORKLOADS | {
    name: (name, False, (1, 8)) for name in ("examples", "large-output")
}
TENSERVE = f"{Path(sys.executable).parent}/tenserve serve"
SERVERS = {
    "tenserve": TENSERVE,
    "handle lane": f"{TENSERVE} --local_lane=false",
    "mosec": f"{sys.executable} -m benchmarks.mosec_server",
    "plain Serve": f"{sys.executable} -m benchmarks.plain_serve",
}
REST_ONLY = ("mosec", "plain Serve")
_WARMING_SECONDS = 2  # The load that `compare.serving` runs after the first answer.
_ROW = (
    "{rate:8.0f}/s  p50 {p50_ms:7.2f} ms  p99 {p99_ms:7.2f} ms  {memory_mb:5.0f} MB"
    "  up in {start_s:.0f} s"
)
Figures = dict[str, dict[str, float]]


def bare_rate(folder: Path) -> float:
    """Session calls a second on one thread, with no server."""
    servable = find_loader("tensorflow").load(folder / "model/1", LoadOptions())
    run = grpc_predict.Decoder(servable.signatures, 1 << 30).decode(
        (folder / "request.grpc").read_bytes()[5:]
    )
    servable.optimize([run])
    servable.run(*run)
    calls, started = 0, time.perf_counter()
    while time.perf_counter() - started < 1:
        calls += bool(servable.run(*run))
    return calls / (time.perf_counter() - started)


def measure(
    name: str, command: str, folder: Path, batching: bool, levels: tuple[int, ...], seconds: int
) -> Figures:
    cells: Figures = {}
    started = time.monotonic()
    with compare.serving(command, folder, batching):
        start = time.monotonic() - started - _WARMING_SECONDS
        protocols = [("REST", "request.json", 8501), ("gRPC", "request.grpc", 8500)]
        for protocol, body, port in protocols[: 1 if name in REST_ONLY else 2]:
            if protocol == "gRPC":
                compare.load_grpc(folder, 1, 1)  # Checks the answer.
            for clients in levels:
                closed = load.run(folder / body, clients, seconds, port)
                cells[f"{protocol} x{clients}"] = closed._asdict()
            paced = load.run(folder / body, clients, seconds, port, rate=closed.rate / 2)
            cells[f"{protocol} at half"] = paced._asdict()
        memory = sum(
            p.memory_full_info().pss
            for p in psutil.Process().children(recursive=True)
            if p.status() != "zombie"
        )
    return {
        cell: figures | {"memory_mb": memory / 1e6, "start_s": start}
        for cell, figures in cells.items()
    }


def chart(results: dict[str, Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    cells = [cell for cell in results if "REST x" in cell and not cell.endswith("x1")]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle("REST requests a second, under load")
    for axes, cell in zip(figure.subplots(2, 3).flat, cells, strict=False):
        rates = {name: figures["rate"] for name, figures in reversed(results[cell].items())}
        bars = axes.barh(
            list(rates),
            list(rates.values()),
            color=["#2f7ed8" if n == "tenserve" else "#aab4c0" for n in rates],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=cell.replace(" REST", ","), xticks=[], xmargin=0.3, frame_on=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("root", type=lambda text: Path(text).resolve())
    options.add_argument("--tf-serving", metavar="PATH", help="a tensorflow_model_server binary")
    options.add_argument("--only", default="*", help="glob over " + ", ".join(WORKLOADS))
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--seconds", type=int, default=3)
    args = options.parse_args()
    for module, last in (
        ("workloads", "batching.config"),
        ("more_workloads", "large-output/answer.npy"),
    ):
        if not (args.root / last).exists():
            subprocess.run([sys.executable, "-m", f"benchmarks.{module}", args.root], check=True)
    servers = SERVERS | ({"TF Serving": args.tf_serving} if args.tf_serving else {})
    results: dict[str, Figures] = {}
    for workload in fnmatch.filter(WORKLOADS, args.only):
        model, batching, levels = WORKLOADS[workload]
        runs: dict[tuple[str, str], list[dict[str, float]]] = {}
        for name, command in list(servers.items()) * args.rounds:
            for cell, figures in measure(
                name, command, args.root / model, batching, levels, args.seconds
            ).items():
                runs.setdefault((f"{workload} {cell}", name), []).append(figures)
        print(f"{workload}: the bare session call runs {bare_rate(args.root / model):.0f}/s")
        for (cell, name), rounds in sorted(runs.items(), key=lambda item: item[0][0]):
            valid = all(each["rate"] for each in rounds)
            figures = {key: median(each[key] for each in rounds) * valid for key in rounds[0]}
            results.setdefault(cell, {})[name] = figures
            print(f"{cell:26} {name:12}", _ROW.format(**figures), flush=True)
    (args.root / "results.json").write_text(json.dumps(results, indent=1))
    chart(results, args.root / "chart.png")


if __name__ == "__main__":
    main()
