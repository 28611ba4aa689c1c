"""Models made of models, on a head and two workers."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from examples.search import run as search
from tests.serving.platforms.conftest import COUNT
from tests.serving.platforms.test_open_inference import numbers, open_events
from tests.support.cluster import running_cluster
from tests.support.models import write_onnx, write_python
from tests.support.server import REPOSITORY, until

CLIENT = """
import asyncio, numpy as np
from deployments.client import Model
from serving.errors import ServingError
model, inputs = Model("onnx"), {"x": np.float32([1]), "text": ["a"]}
answers = [asyncio.run(model.predict(inputs)) for _ in range(2)] + [model.predict_blocking(inputs)]
print({(each.outputs["y"].item(), each.outputs["loud"].item(), each.version) for each in answers})
for wrong in ({"signature": "z"}, {"timeout": "soon"}):
    try:
        model.predict_blocking(inputs, **wrong)
    except (ServingError, ValueError) as error:
        print(type(error).__name__)
"""
USES_A_NEIGHBOUR = COUNT.replace("import time", "import time, helper")


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        for _ in range(2):
            cluster.add_worker()
        root = cluster.home
        search.release(root, 1)
        onnx = {
            "name": "onnx",
            "base_path": write_onnx(root / "onnx/1", 1),
            "model_platform": "onnx",
        }
        write_python(root / "count/1", USES_A_NEIGHBOUR, helper="")
        count = {"name": "count", "base_path": root / "count", "model_platform": "python"}
        cluster.deploy(*search.models(root), onnx, count)
        until(lambda: cluster.get("/readyz").status == 200)
        yield cluster


def test_a_swap_and_a_killed_shard_fail_no_call_and_mix_no_versions(cluster):
    stop, seen = threading.Event(), []

    def ask():
        while not stop.wait(0.02):
            reply = cluster.predict("search", ["glass tea pot"])
            row = reply.json().get("predictions", [None])[0]
            seen.append(
                (reply.version, row["titles"][0], round(row["scores"][0], 4)) if row else reply.body
            )

    (thread := threading.Thread(target=ask)).start()
    try:
        shards = [each["replicas"][0] for each in cluster.version("items", 1)["shards"]]
        assert len({each["node"] for each in shards}) == 2
        os.kill(shards[0]["pid"], signal.SIGKILL)
        before = len(seen)
        until(lambda: len(seen) > before + 5)
        search.release(cluster.home, 2)
        until(lambda: seen[-1][0] == 2 and cluster.available("items") == {2})
    finally:
        stop.set()
        thread.join()
    assert set(seen) == {(1, "glass tea pot", 1), (2, "glass tea pot", 1)}


def test_other_platforms_load_no_tensorflow_and_stream_from_any_node(cluster):
    for name in ("onnx", "count"):
        (replica,) = cluster.replicas(name, 1)
        assert "libtensorflow" not in Path(f"/proc/{replica['pid']}/maps").read_text()
    assert numbers(open_events(cluster, 300)[1].read()) == list(range(1000, 1300))
    (cluster.home / "count/paused").touch()
    _, reply = open_events(cluster, 5)
    first = reply.readline() + reply.readline()
    os.kill(replica["pid"], signal.SIGKILL)
    assert numbers(first + reply.read()) == [1000, "The stream was lost with its replica."]


def test_the_python_client_blocks_or_runs_on_any_loop(cluster):
    environment = os.environ | {"RAY_ADDRESS": cluster.nodes.address}
    printed = subprocess.check_output(
        [sys.executable, "-c", CLIENT], env=environment, text=True, cwd=REPOSITORY
    )
    assert printed.splitlines()[-3:] == ["{(2.0, b'aa', 1)}", "ServingError", "ValueError"]
