"""python -m benchmarks.features DIR [NAME ...]: each interface and feature, beside a plain call.

DIR holds the workloads that benchmarks.servers exported.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import load
from examples.search import run as search
from serving.core.routes import ModelSpec
from serving.loaders.base import LoadOptions, find_loader
from serving.protocol import framing, protos, tensor_proto
from serving.protocol.open_inference.messages import SCHEMA, SERVICE
from serving.protocol.tfs import grpc_client
from tests.serving.platforms.test_python import CALLS, code
from tests.support.cluster import running_cluster
from tests.support.models import Exports, write_onnx, write_python, write_table
from tests.support.server import Client, Server, until, write_config

SECONDS = 2
PYTHON_CLIENT = """
import asyncio, sys, time, numpy as np
from deployments.client import Model
model, x = Model("m"), {"x": np.ones(eval(sys.argv[1]), "f")}
async def calls(end):
    count = 0
    while time.monotonic() < end:
        count += bool(await model.predict(x))
    return count
async def main(clients):
    return sum(await asyncio.gather(*[calls(time.monotonic() + 2) for _ in range(clients)])) / 2
model.predict_blocking(x)
print(asyncio.run(main(1)), asyncio.run(main(16)))
"""
# What `context.predict` is compared with: the same call, made with gRPC's own library.
BY_GRPC = """
import functools, grpc, pathlib
from serving.core.routes import ModelSpec
from serving.protocol.tfs import grpc_client
@functools.cache
def stub():
    channel = grpc.insecure_channel(pathlib.Path(%r).read_text())
    return channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
def look_up(x):
    request = grpc_client.request(ModelSpec("t"), "", {"keys": x.astype("i8")})
    return grpc_client.outputs(stub()(request))[0]["values"]
"""


class Caller:
    """Prints the rates of one client and of 16."""

    def __init__(self, server: Client, scratch: Path, scheme: str = "http", *headers: str) -> None:
        self._server, self._scratch, self._scheme, self._headers = server, scratch, scheme, headers

    def __call__(self, label: str, path: str, body: Any, *headers: str) -> None:
        is_grpc = not path.startswith("v")
        file = self._scratch / ("request.grpc" if is_grpc else "request.json")
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        file.write_bytes(framing.grpc_frame(data) if is_grpc else data)
        port = self._server.port if is_grpc else self._server.rest_port
        url, more = f"{self._scheme}://127.0.0.1:{port}/{path}", (*self._headers, *headers)
        lone, many = (load.run(file, n, SECONDS, port, url=url, headers=more) for n in (1, 16))
        print(
            f"{label:44} {lone.rate:7.0f}/s alone, {many.rate:7.0f}/s with 16 clients", flush=True
        )

    def predict(self, label: str, model: str, **inputs: Any) -> None:
        self(
            label,
            "tensorflow.serving.PredictionService/Predict",
            grpc_client.request(ModelSpec(model), "", inputs),
        )


def _input(root: Path, name: str) -> Any:
    request = protos.PredictRequest.FromString((root / name / "request.grpc").read_bytes()[5:])
    return tensor_proto.decode(request.inputs["x"], 1 << 30)


def _serving(scratch: Path, models: list[dict[str, Any]], *flags: str) -> Server:
    return Server(
        scratch, f"--model_config_file={write_config(scratch / 'c.json', models)}", *flags
    )


def _ready(server: Client) -> None:
    until(lambda: server.get("/readyz").status == 200)


def interfaces(root: Path, scratch: Path) -> None:
    models = [{"name": name, "base_path": root / name / "model"} for name in ("mlp", "mobilenet")]
    models.append({"name": "e", "base_path": Exports(scratch).publish(scratch / "e/1", "examples")})
    with _serving(scratch, models) as server:
        _ready(server)
        call = Caller(server, scratch)
        for name in ("mlp", "mobilenet"):
            x = _input(root, name)
            tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
            call.predict(f"{name}, gRPC", name, x=x)
            call(f"{name}, REST rows", f"v1/models/{name}:predict", {"instances": x.tolist()})
            call(
                f"{name}, REST columns", f"v1/models/{name}:predict", {"inputs": {"x": x.tolist()}}
            )
            raw = SCHEMA["ModelInferRequest"](
                model_name=name, inputs=[tensor], raw_input_contents=[x.tobytes()]
            )
            call(f"{name}, ModelInfer", f"{SERVICE}/ModelInfer", raw.SerializeToString())
            call(
                f"{name}, /v2/ JSON",
                f"v2/models/{name}/infer",
                {"inputs": [tensor | {"data": x.ravel().tolist()}]},
            )
            tensor["parameters"] = {"binary_data_size": x.nbytes}
            head = json.dumps(
                {"inputs": [tensor], "parameters": {"binary_data_output": True}}
            ).encode()
            length = f"inference-header-content-length:{len(head)}"
            call(f"{name}, /v2/ binary", f"v2/models/{name}/infer", head + x.tobytes(), length)
        for count in (1, 1000):
            body = {"signature_name": "classify", "examples": [{"x": 0.5}] * count}
            call(f"Classify of {count}, REST", "v1/models/e:classify", body)
            request = protos.ClassificationRequest(
                model_spec={"name": "e", "signature_name": "classify"}
            )
            for _ in range(count):
                request.input.example_list.examples.add().features.feature[
                    "x"
                ].float_list.value.append(0.5)
            call(
                f"Classify of {count}, gRPC",
                "tensorflow.serving.PredictionService/Classify",
                request.SerializeToString(),
            )


def settings(root: Path, scratch: Path) -> None:
    (scratch / "keys").write_text("key")
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
    subprocess.run(openssl.split(), cwd=scratch, check=True, capture_output=True)
    (scratch / "tls").write_text(
        "".join(f"server_{n}: {json.dumps((scratch / n).read_text())}\n" for n in ("key", "cert"))
    )
    x, variants = (
        _input(root, "mlp"),
        {
            "plain": {},
            "split": {"traffic": {1: 50, 2: 50}},
            "rollout": {"rollout": {"step_seconds": 999}},
        },
    )
    for name in variants:
        shutil.copytree(root / "mlp/model/1", scratch / name / "1")
    shutil.copytree(root / "mlp/model/1", scratch / "split/2")
    models = [{"name": name, "base_path": scratch / name} | own for name, own in variants.items()]
    with _serving(scratch, models) as server:
        _ready(server)
        shutil.copytree(root / "mlp/model/1", scratch / "next").rename(scratch / "rollout/2")
        until(lambda: (server.admin("rollout")["rollout"] or {}).get("stage") == "shadow")
        for name in variants:
            Caller(server, scratch).predict(f"mlp, gRPC, {name}", name, x=x)
        Caller(server, scratch, "http", "x-server-timing:1").predict(
            "mlp, gRPC, Server-Timing", "plain", x=x
        )
    for flag in (
        "--api_keys_file=keys",
        "--ssl_config_file=tls",
        "--local_lane=false",
        "--access_log",
    ):
        with _serving(scratch, models[:1], flag) as server:
            _ready(server)
            call = Caller(
                server, scratch, "https" if "ssl" in flag else "http", "authorization:Bearer key"
            )
            call.predict(f"mlp, gRPC, {flag}", "plain", x=x)


def python_client(root: Path, scratch: Path) -> None:
    with running_cluster() as cluster:
        cluster.deploy({"name": "m", "base_path": root / "tiny/model"})
        _ready(cluster)
        for size in (3, 150_000):
            environment = os.environ | {"RAY_ADDRESS": cluster.nodes.address}
            command = sys.executable, "-c", PYTHON_CLIENT, str(size)
            rates = subprocess.check_output(
                command, env=environment, stderr=subprocess.DEVNULL
            ).split()[-2:]
            lone, many = map(float, rates)
            print(f"The Python client, {size} floats: {lone:.0f}/s alone, {many:.0f}/s with 16")


def platforms(root: Path, scratch: Path) -> None:
    search.release(scratch, 1)
    write_table(scratch / "t/1", 1)
    write_python(scratch / "plain/1", code("return {'y': x}"))
    write_python(scratch / "hop/1", CALLS["blocking"], {"t": 1})
    by_grpc = BY_GRPC % str(scratch / "address") + code("return {'y': look_up(x)}")
    write_python(scratch / "grpc/1", by_grpc)
    write_python(scratch / "stream/1", code("yield from ({'y': x} for _ in range(5000))"))
    models = [
        {"name": n, "base_path": scratch / n, "model_platform": "python"}
        for n in ("plain", "hop", "grpc", "stream")
    ]
    table = {"base_path": scratch / "t", "model_platform": "lookup_table"}
    models += [
        table | {"name": "t"},
        table | {"name": "sharded", "shards": 2},
        *search.models(scratch),
    ]
    models.append(
        {"name": "onnx", "base_path": write_onnx(scratch / "onnx/1", 1), "model_platform": "onnx"}
    )
    with _serving(scratch, models) as server:
        _ready(server)
        (scratch / "address").write_text(f"127.0.0.1:{server.port}")
        call = Caller(server, scratch)
        for size in (10, 10_000):
            x = np.arange(size, dtype="f") % 100
            call.predict(f"ONNX, {size} floats", "onnx", x=x, text=["a"])
            call.predict(f"Python, {size} floats", "plain", x=x)
            call.predict(f"A table, {size} keys", "t", keys=x.astype("i8"))
            call.predict(f"Python that calls that table, {size} keys", "hop", x=x)
            call.predict(f"The same by a gRPC client, {size} keys", "grpc", x=x)
            call.predict(f"A table in 2 shards, {size} keys", "sharded", keys=x.astype("i8"))
        call.predict("examples/search", "search", text=["green rain boots"])
        started, body = (
            time.monotonic(),
            {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]},
        )
        count = server.request("POST", "/v2/models/stream/infer_stream", body).body.count(b"data: ")
        print(f"One stream: {count / (time.monotonic() - started):.0f} results a second")


def table_loads(root: Path, scratch: Path) -> None:
    code = "import sys, benchmarks.features as f; f._load_table(sys.argv[1], int(sys.argv[2]))"
    for rows in (1_000_000, 10_000_000):
        for kind in ("i8", "S12"):
            keys = np.random.default_rng(0).permutation(rows).astype(kind)
            np.savez(scratch / "table.npz", keys=keys, values=np.ones((rows, 16), "f"))
            for shards in (1, 4):
                size = (scratch / "table.npz").stat().st_size / 1e6
                print(
                    f"{rows} {kind} keys, {size:.0f} MB, one shard of {shards}: ",
                    end="",
                    flush=True,
                )
                subprocess.run([sys.executable, "-c", code, scratch, str(shards)], check=True)


def _load_table(folder: str, shards: int) -> None:
    def megabytes(name: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0]) / 1e3

    before, started = megabytes("VmRSS:"), time.monotonic()
    find_loader("lookup_table").load(Path(folder), LoadOptions(shards=shards, shard=0))
    print(f"{time.monotonic() - started:.1f} s, a peak of {megabytes('VmHWM:') - before:.0f} MB")


def waiting_work(root: Path, scratch: Path) -> None:
    """A model that holds the GIL while it waits stands in for one that is short of cores."""
    write_python(
        scratch / "m/1", code("__import__('ctypes').PyDLL(None).usleep(5000); return {'y': x}")
    )
    with _serving(
        scratch, [{"name": "m", "base_path": scratch / "m", "model_platform": "python"}]
    ) as server:
        _ready(server)
        for _ in range(5):
            Caller(server, scratch).predict(
                f"{len(server.replicas('m', 1))} replicas", "m", x=np.ones(1, "f")
            )


BENCHMARKS: list[Callable[[Path, Path], None]] = [
    interfaces,
    settings,
    python_client,
    platforms,
    table_loads,
    waiting_work,
]
if __name__ == "__main__":
    for benchmark in BENCHMARKS:
        if benchmark.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(sys.argv[1]).resolve(), Path(folder))
