"""In fresh processes, where nothing has imported TensorFlow's Python API."""

import os
import subprocess
import sys

import tensorflow as tf

from tests.conformance.make_models import save, signature, spec

PRELUDE = """
import sys, pathlib, numpy as np, psutil
from serving.loaders.base import LoadOptions, find_loader
RUN = "serving_default", {"x": np.float32([1])}, ("y",)
def load(platform="tensorflow"):
    return find_loader(platform).load(pathlib.Path(sys.argv[1]), LoadOptions())
"""


def printed(code, path="", **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")} | variables
    command = sys.executable, "-c", PRELUDE + code, path
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_serving_leaves_the_python_api_for_later(exports, tmp_path):
    path = exports.publish(tmp_path / "1", "affine", 5) / "1"
    (path / "model.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
    )
    code = """
for servable in load(), load("tflite"):
    servable.optimize([RUN])
    print(servable.run(*RUN)["y"], "tensorflow.python.eager" in sys.modules)
import tensorflow as tf
print(int(tf.constant(1) + 1))
"""
    assert printed(code, path).stdout == "[6.] False\n[6.] False\n2\n"


def test_an_op_that_only_the_python_api_brings_is_found():
    code = (
        "from serving.loaders.tensorflow.runtime import has_op; print(has_op('AudioMicrofrontend'))"
    )
    assert printed(code).stdout == "True\n"


def test_device_plugins_get_the_python_api_that_loads_them(tmp_path):
    (tmp_path / "tensorflow-plugins").mkdir()
    code = "import serving.loaders.tensorflow.runtime; print('tensorflow' in sys.modules)"
    assert printed(code, PYTHONPATH=str(tmp_path)).stdout == "True\n"


def test_a_failing_op_logs_no_payload(tmp_path):
    number = signature(lambda x: {"y": tf.strings.to_number(x)}, x=spec("string", None))
    save(tmp_path, {"serving_default": number})
    code = """
try:
    load().run(RUN[0], {"x": np.array([b"private"], object)}, RUN[2])
except Exception as error:
    print(error)
"""
    result = printed(code, tmp_path)
    assert ("private" in result.stdout, "private" in result.stderr) == (True, False)


def test_a_large_model_is_held_once_and_freed_when_dropped(exports):
    code = """
import serving.loaders.tensorflow.runtime, serving.memory
before = psutil.Process().memory_info()
for _ in range(3):
    servable = load()
    servable.optimize([RUN])
    serving.memory.return_memory()
    now = psutil.Process().memory_info()
    del servable
print((now.rss - now.shared - before.rss + before.shared) / 200e6)
"""
    # Otherwise malloc keeps some freed tensors in the heap of whichever thread restored them.
    result = printed(code, exports.path("heavy", 200), MALLOC_MMAP_THRESHOLD_=str(1 << 17))
    assert 1 < float(result.stdout) < 1.2
