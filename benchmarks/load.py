"""Load from h2load, on loopback, with each call's time."""

import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    rate: float
    p50_ms: float
    p99_ms: float


def _evenly(rate: float, seconds: float, clients: int) -> list[str]:
    """h2load paces each connection, 100 times a second at most. Connections that begin together
    would send in bursts, so these begin in turn."""
    at_once = math.ceil(rate / 1000)
    connections = max(clients, 10 * at_once)
    return [
        f"-c{connections}",
        f"-n{max(connections, round(rate * seconds))}",
        f"-r{at_once}",
        f"--rate-period={round(1000 * at_once / rate)}ms",
        f"--rps={rate / connections}",
    ]


def run(
    body: Path,
    clients: int,
    seconds: float,
    port: int,
    rate: float = 0,
    url: str = "",
    headers: Sequence[str] = (),
) -> Result:
    """`body` is a request.json or a request.grpc. With `rate`, calls are sent on a timetable, over
    enough connections that none waits for another. Any error makes the result zero."""
    is_grpc = body.suffix == ".grpc"
    if is_grpc:
        connections, path = min(4, clients), "tensorflow.serving.PredictionService/Predict"
        flags = [f"-m{clients // connections}", "-Hcontent-type:application/grpc", "-Hte:trailers"]
    else:
        connections, path, flags = clients, "v1/models/m:predict", ["--h1"]
    flags += _evenly(rate, seconds, clients) if rate else [f"-D{seconds}", f"-c{connections}"]
    with tempfile.NamedTemporaryFile() as log:
        command = "h2load", "-d", body, f"--log-file={log.name}"
        report = subprocess.check_output(
            [
                *command,
                *flags,
                *[f"-H{each}" for each in headers],
                url or f"http://127.0.0.1:{port}/{path}",
            ],
            text=True,
            timeout=seconds + 120,
        )
        calls = np.loadtxt(log.name, ndmin=2)
    if not len(calls) or (calls[:, 1] != 200).any():
        return Result(0, 0, 0)
    # h2load ignores grpc-status, but a failed call has no data. Each reply has over 30 bytes.
    if is_grpc and int(re.findall(r"\((\d+)\) data", report)[0]) < 30 * len(calls):
        return Result(0, 0, 0)
    if rate:
        seconds = ((calls[:, 0] + calls[:, 2]).max() - calls[:, 0].min()) / 1e6
    return Result(len(calls) / seconds, *(np.percentile(calls[:, 2], (50, 99)) / 1e3).tolist())
