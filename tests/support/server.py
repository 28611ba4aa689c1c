"""A real server process, and clients for it."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import psutil
import pytest

from serving.protocol import protos, tensor_proto

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]


def program(name):
    if not (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip(f"{name} is not installed")
    return path


def free_port():
    """Below the range that the kernel hands to Ray and to clients."""
    while True:
        free_port.last += 1
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", free_port.last))
            return free_port.last


# Test processes that run side by side each have a range of their own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
free_port.last = 20000 + _WORKER * 5000 + os.getpid() % 40 * 100


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, seconds=150):
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except (OSError, LookupError, http.client.HTTPException) as error:
            last = error
        time.sleep(0.05)
    raise AssertionError(f"Not true after {seconds} s: {last!r}")


def tenserve(*arguments, **options):
    command = [BIN / "tenserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def write_config(path, models):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"models": models}, default=str))
    draft.rename(path)
    return path


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def version(self):
        return int(self.headers["X-Model-Version"])


class Client:
    def __init__(self):
        self.port, self.rest_port = free_port(), free_port()
        self.headers = {}

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=90)

    def request(self, method, path, body=None, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(self.connect()) as connection:
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def get(self, path):
        return self.request("GET", path)

    def predict(self, model, values=(1.0,), signature="", headers=None):
        body = {"signature_name": signature, "instances": list(values)}
        return self.request("POST", f"/v1/models/{model}:predict", body, headers)

    def channel(self):
        return grpc.insecure_channel(
            f"127.0.0.1:{self.port}", [("grpc.use_local_subchannel_pool", 1)]
        )

    def states(self, model):
        statuses = self.get(f"/v1/models/{model}").json().get("model_version_status", [])
        return {int(each["version"]): each["state"] for each in statuses}

    def available(self, model):
        return {version for version, state in self.states(model).items() if state == "AVAILABLE"}

    def wait_for(self, model, *versions):
        until(lambda: self.available(model) == set(versions))

    def admin(self, model=""):
        return self.get(f"/admin/models/{model}").json()

    def version(self, model, number):
        return {each["version"]: each for each in self.admin(model)["versions"]}[number]

    def replicas(self, model, number):
        return self.version(model, number)["replicas"]

    def wait_for_warning(self, model, text):
        until(lambda: text in " ".join(self.admin(model)["warnings"]))


class Server(Client):
    def __init__(
        self, folder, *flags, command=("tenserve", "serve"), wrapper=(), env=None, cwd=None
    ):
        super().__init__()
        self.folder, self._cwd = folder, cwd or folder
        ports = f"--port={self.port}", f"--rest_api_port={self.rest_port}"
        self._command = [*wrapper, BIN / command[0], *command[1:], *ports, *map(str, flags)]
        self._env = os.environ | {"XDG_STATE_HOME": str(folder / "state")} | (env or {})
        self._log = folder / f"server-{self.port}.log"

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._env, cwd=self._cwd
            )
        return self

    def wait_until_open(self):
        until(lambda: self.process.poll() is not None or is_open(self.rest_port))
        assert self.process.poll() is None, self.log()
        return self

    def log(self):
        return self._log.read_text()

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def titled(self, text):
        return with_title(self.processes(), text)

    def ray_store(self):
        """Every value in its Ray's key-value store."""
        (gcs,) = self.titled("gcs_server")[:1]
        (port,) = {each.laddr.port for each in gcs.net_connections() if each.status == "LISTEN"}
        command = sys.executable, "-m", "tests.support.ray_store", f"127.0.0.1:{port}"
        return subprocess.check_output(command, env=gcs.environ(), cwd=REPOSITORY)

    def memory(self):
        return sum(process.memory_full_info().pss for process in self.titled(""))

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(90)

    def command(self, *arguments):
        return tenserve(*arguments, "--url", f"http://127.0.0.1:{self.rest_port}")

    def __enter__(self):
        return self.start()

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.log()[-6000:])


def with_title(processes, text):
    """Leaves out those that have ended meanwhile."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if process.cmdline() and text in " ".join(process.cmdline()) else []
    return found


def all_gone(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(runs, processes))


def grpc_predict(channel, model, values, signature="", name="x", **options):
    """The outputs, and the version that gave them."""
    model, _, label = model.partition("/labels/")
    spec = {"name": model, "signature_name": signature} | (
        {"version_label": label} if label else {}
    )
    request = protos.PredictRequest(model_spec=spec)
    tensor = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
    request.inputs[name].MergeFromString(tensor_proto.encode(tensor, as_content=True))
    call = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    reply = protos.PredictResponse.FromString(
        call(request.SerializeToString(), **{"timeout": 90} | options)
    )
    outputs = {key: tensor_proto.decode(value, 1 << 30) for key, value in reply.outputs.items()}
    return outputs, reply.model_spec.version.value


class Traffic:
    """Steady REST and gRPC calls to a model whose version N answers x + N. None may fail."""

    def __init__(self, client, model, table=False, pause=0.01, threads=2, signature="", x=2):
        self._client, self.model, self._table, self._pause = client, model, table, pause
        self._signature, self._x = signature, x
        self.versions, self.failures, self.slowest = Counter(), [], 0.0
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(i % 2,)) for i in range(threads)]

    def _call(self, channel):
        if channel is None:
            response = self._client.predict(self.model, [self._x], self._signature)
            assert response.status == 200, response.body
            (row,) = response.json()["predictions"]
            return row["values"] if self._table else row, response.version
        if self._table:
            outputs, version = grpc_predict(channel, self.model, np.array([self._x]), name="keys")
            return outputs["values"][0], version
        outputs, version = grpc_predict(channel, self.model, [self._x], self._signature)
        return outputs["y"][0], version

    def _run(self, use_grpc):
        with self._client.channel() as channel:
            while not self._stop.wait(self._pause):
                started = time.monotonic()
                try:
                    answer, version = self._call(channel if use_grpc else None)
                    assert abs(answer - self._x - version) < 1e-4, f"WRONG: {version} gave {answer}"
                    self.versions[version] += 1
                except Exception as error:
                    self.failures.append(repr(error)[:300])
                self.slowest = max(self.slowest, time.monotonic() - started)

    def sees(self, version, calls=5):
        before = self.versions[version]
        until(lambda: self.failures or self.versions[version] >= before + calls)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self.failures, (len(self.failures), self.failures[:3])
        assert self.versions
