"""python -m benchmarks.servers DIR: requests a second, beside TensorFlow Serving.

The servers run one at a time, in turn, for several rounds. An answer is checked against
TensorFlow's before each load, and a load that saw an error counts as zero. Needs h2load.
"""

import argparse
import json
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean, median

import grpc
import numpy as np

from benchmarks import load
from serving.protocol import protos
from tests.support.server import BIN, until

REST_PORT, GRPC_PORT = 8501, 8500
# Calls in flight under load.
CLIENTS = {
    **dict.fromkeys(("tiny", "mlp"), 64),
    **dict.fromkeys(("mobilenet", "resnet", "jpeg"), 8),
    **dict.fromkeys(
        ("transformer", "ranker", "embedder", "features", "lstm", "cnn", "examples"), 32
    ),
}
Cells = dict[str, load.Result]


def check(folder: Path) -> bool:
    url = f"http://127.0.0.1:{REST_PORT}/v1/models/m:predict"
    with urllib.request.urlopen(url, (folder / "request.json").read_bytes(), timeout=60) as reply:
        by_rest = json.load(reply)["predictions"]
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}") as channel:
        predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        data = predict((folder / "request.grpc").read_bytes()[5:], timeout=60)
    answer = np.load(folder / "answer.npy").ravel()
    for values in (by_rest, protos.PredictResponse.FromString(data).outputs["y"].float_val):
        np.testing.assert_allclose(np.ravel(values), answer, atol=1e-3 * abs(answer).max())
    return True


@contextmanager
def serving(command: list[str], folder: Path) -> Iterator[None]:
    flags = [f"--port={GRPC_PORT}", f"--rest_api_port={REST_PORT}", "--model_name=m"]
    with open(folder / "server.log", "w") as log:
        command = [*command, *flags, f"--model_base_path={folder}/model"]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        until(lambda: check(folder))
        load.run(folder / "request.grpc", 8, 1, GRPC_PORT)
        yield
    finally:
        server.terminate()
        server.wait(90)


def commands(folder: Path, tf_serving: str | None) -> dict[str, list[str]]:
    found = {"tenserve": [str(BIN / "tenserve"), "serve"]}
    if tf_serving:
        # With its default threads, it refuses 64 clients.
        found["plain"] = plain = [tf_serving, "--grpc_max_threads=256"]
        parameters = f"--batching_parameters_file={folder}/batching.config"
        found["batched"] = [*plain, "--enable_batching", parameters, "--rest_api_num_threads=64"]
    return found


def measure(command: list[str], folder: Path, seconds: int, paced: bool) -> Cells:
    cells = {}
    with serving(command, folder):
        for protocol, body, port in ("REST", "json", REST_PORT), ("gRPC", "grpc", GRPC_PORT):
            request, most = folder / f"request.{body}", CLIENTS[folder.name]
            cells[f"{protocol} x1"] = load.run(request, 1, seconds, port)
            cells[f"{protocol} x{most}"] = full = load.run(request, most, seconds, port)
            if paced and full.rate:
                cells[f"{protocol} half"] = load.run(request, most, seconds, port, full.rate / 2)
            check(folder)
    return cells


def _middle(rounds: list[Cells], cell: str) -> load.Result:
    results = [each.get(cell, load.Result(0, 0, 0)) for each in rounds]
    valid = all(each.rate for each in results)
    return load.Result(*[median(values) * valid for values in zip(*results, strict=True)])


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("root", type=lambda text: Path(text).resolve())
    options.add_argument("--tf-serving", metavar="PATH", help="a tensorflow_model_server binary")
    options.add_argument("--only", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--seconds", type=int, default=2)
    args = options.parse_args()
    if missing := [name for name in args.only if not (args.root / name / "answer.npy").exists()]:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.workloads", args.root, *missing], check=True
        )
    ratios = []
    for folder in (args.root / name for name in args.only):
        servers = commands(folder, args.tf_serving)
        rounds: dict[str, list[Cells]] = {name: [] for name in servers}
        for name in list(servers) * args.rounds:
            rounds[name].append(measure(servers[name], folder, args.seconds, name == "tenserve"))
        for cell in rounds["tenserve"][0]:
            ours, *others = (_middle(each, cell) for each in rounds.values())
            line = f"{folder.name:12} {cell:9} {ours.rate:7.0f}/s  p99 {ours.p99_ms:7.2f} ms"
            if best := max((each.rate for each in others), default=0):
                ratios.append(ours.rate / best)
                line += f"  TensorFlow Serving {best:7.0f}/s  ratio {ratios[-1]:.2f}"
            print(line, flush=True)
    if ratios and all(ratios):
        print(f"Geometric mean, capped at 4: {geometric_mean(min(r, 4) for r in ratios):.2f}")


if __name__ == "__main__":
    main()
