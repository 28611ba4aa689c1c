import pytest

from tests.support.inprocess import InProcess
from tests.support.models import write_onnx, write_python, write_table

ECHO = """
import numpy as np
KINDS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 string"

class Model:
    inputs = outputs = {kind: (kind, [-1, 2]) for kind in KINDS.split()}
    stateless = True

    def predict(self, **inputs):
        return inputs
"""
COUNT = """
import time

class Model:
    inputs = {"n": ("int64", [1])}
    outputs = {"i": ("int64", [1]), "filler": ("string", [1])}
    stateless = True

    def __init__(self, context):
        self.log, self.version = context.path.parent / "log", context.version

    def predict(self, n):
        i = 0
        try:
            for i in range(abs(n[0])):
                if i == 13 and n[0] == 14:
                    raise KeyError("unlucky")
                while i and (self.log.parent / "paused").exists():
                    time.sleep(0.01)
                self.log.write_text(f"made {i}")
                yield {"i": [i + 1000 * self.version], "filler": ["x" * 100_000 * int(n[0] < 0)]}
        finally:
            self.log.write_text(f"closed at {i}")
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory, exports):
    root = tmp_path_factory.mktemp("platforms")
    paths = {
        "echo": ("python", write_python(root / "echo/1", ECHO)),
        "count": ("python", write_python(root / "count/1", COUNT)),
        "onnx": ("onnx", write_onnx(root / "onnx/1", 1)),
        "table": ("lookup_table", write_table(root / "table/1", 1)),
        "tool": ("tensorflow", exports.publish(root / "tool/1", "tool", 1)),
    }
    models = [
        {"name": name, "base_path": path, "model_platform": kind, "version_labels": {"stable": 1}}
        for name, (kind, path) in paths.items()
    ]
    with InProcess(root, *models) as server:
        for name in paths:
            server.wait_for(name, 1)
        yield server
