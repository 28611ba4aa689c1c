"""Models with ops of other packages, each loaded by a process that has imported none."""

import json
import subprocess
import sys

import pytest

from tests.support.server import REPOSITORY

SERVE = """
import json, pathlib, sys
from collections import deque
from serving.core.calls import Call
from serving.engine.runner import Runner
from serving.loaders.base import LoadOptions, find_loader
servable = find_loader("tensorflow").load(pathlib.Path(sys.argv[1]), LoadOptions())
done = deque()
call = Call("rest/predict", memoryview(sys.argv[2].encode()), None, 0, 60)
Runner("m", 1, servable, LoadOptions()).answer(deque([call]), done, None)
print(json.dumps([done[0].body.decode(), servable.signatures["serving_default"].effect]))
"""
TEXT = """
import sys, tensorflow as tf, tensorflow_text as text
root = tf.Module()
root.tokenizer = text.FastWordpieceTokenizer(["[UNK]", "a", "b", "##b"])
ids = tf.function(lambda x: root.tokenizer.tokenize(text.case_fold_utf8(x)).to_tensor())
tf.saved_model.save(root, sys.argv[1], ids.get_concrete_function(tf.TensorSpec([None], tf.string)))
print([[1, 3, 2]])
"""
FOREST = """
import sys, numpy as np, ydf
x = np.random.default_rng(0).random((2, 300), "f")
learner = ydf.GradientBoostedTreesLearner("y", task=ydf.Task.REGRESSION, num_trees=9)
model = learner.train({"a": x[0], "b": x[1], "y": x[0] * x[1]}, verbose=0)
model.to_tensorflow_saved_model(sys.argv[1], mode="tf")
print(model.predict({"a": np.float32([0.5]), "b": np.float32([0.25])}).tolist())
"""


def python(code, *arguments):
    command = sys.executable, "-c", code, *arguments
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY).splitlines()[-1])


@pytest.mark.parametrize(
    ("export", "inputs"),
    [
        pytest.param(TEXT, ["Ab B"], id="text"),
        pytest.param(FOREST, {"a": [0.5], "b": [0.25]}, id="forest", marks=pytest.mark.forests),
    ],
)
def test_an_installed_package_is_loaded_with_no_setting(export, inputs, tmp_path):
    expected = python(export, tmp_path)
    body, effect = python(SERVE, tmp_path, json.dumps({"inputs": inputs}))
    got = json.loads(body)["outputs"]
    assert (got if export is TEXT else pytest.approx(got, 1e-7), effect) == (expected, "")
