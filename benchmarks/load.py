"""Load from h2load, on loopback, with each call's time."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    rate: float
    p50_ms: float
    p99_ms: float


def run(
    body: Path, clients: int, seconds: float, port: int, model: str = "m", rate: float = 0
) -> Result:
    """`body` is a request.json or a request.grpc. With `rate`, calls are sent on a timetable, over
    enough connections that none waits for another. Any error makes the result zero."""
    is_grpc = body.suffix == ".grpc"
    if is_grpc:
        connections, path = min(4, clients), "tensorflow.serving.PredictionService/Predict"
        flags = [
            f"-m{clients // connections}",
            "-H",
            "content-type:application/grpc",
            "-H",
            "te:trailers",
        ]
    else:
        connections, path, flags = clients, f"v1/models/{model}:predict", ["--h1"]
    flags += [f"--rps={rate / connections}"] if rate else []
    with tempfile.NamedTemporaryFile() as log:
        command = "h2load", f"-D{seconds}", f"-c{connections}", "-d", body, f"--log-file={log.name}"
        report = subprocess.check_output(
            [*command, *flags, f"http://127.0.0.1:{port}/{path}"], text=True, timeout=seconds + 120
        )
        calls = np.loadtxt(log.name, ndmin=2)
    if not len(calls) or (calls[:, 1] != 200).any():
        return Result(0, 0, 0)
    # h2load ignores grpc-status, but a failed call has no data. Each reply has over 50 bytes.
    if is_grpc and int(re.findall(r"\((\d+)\) data", report)[0]) < 50 * len(calls):
        return Result(0, 0, 0)
    return Result(len(calls) / seconds, *(np.percentile(calls[:, 2], (50, 99)) / 1e3).tolist())
