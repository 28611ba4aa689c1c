import os

import numpy as np
import pytest

from serving.errors import ServingError
from serving.loaders.base import LoadOptions
from serving.sources.publish import check_export
from tests.support.engine import load, run
from tests.support.models import write_onnx, write_table


def test_it_answers_tensorflow_servings_api_and_names_bad_input(server):
    def ask(**inputs):
        return server.request("POST", "/v1/models/onnx:predict", {"inputs": inputs})

    assert ask(x=[1, 2], text=["é"]).json() == {"outputs": {"loud": ["éé"], "y": [2, 3]}}
    assert "Invalid rank for input: x" in ask(x=[[1]], text=[]).json()["error"]
    assert "must be UTF-8" in ask(x=[1], text=[{"b64": "/w=="}]).json()["error"]


def test_external_weights_are_checked_and_outlast_their_file(tmp_path):
    path = write_onnx(tmp_path / "1", 5, size=100_000, external=True) / "1"
    servable, _ = load(path, "onnx")
    with (path / "w.bin").open("r+b") as file:
        file.write(bytes(400_000))
    assert set(run(servable, x=np.float32([1]), text=np.array([], object))["y"]) == {6}
    model = (path / "model.onnx").read_bytes()
    for damage, cause in (
        (lambda: os.truncate(path / "w.bin", 9), "w.bin has 9 of its 400000 bytes"),
        ((path / "w.bin").unlink, "w.bin is missing"),
        (lambda: (path / "model.onnx").write_bytes(model.replace(b"400000", b"40000j")), "number"),
    ):
        damage()
        with pytest.raises(ServingError, match=cause):
            check_export(path, "onnx", LoadOptions())


def test_no_prefix_of_a_model_passes_for_whole(tmp_path):
    file = write_onnx(tmp_path / "1", 5) / "1/model.onnx"
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        with pytest.raises(ServingError, match="cut short"):
            check_export(file.parent, "onnx", LoadOptions())


@pytest.mark.parametrize("platform", ["tensorflow", "python", "tflite", "lookup_table"])
def test_a_folder_of_another_platform_is_named(platform, tmp_path):
    with pytest.raises(ServingError, match="need `model_platform: onnx`"):
        check_export(write_onnx(tmp_path / "a/1", 1) / "1", platform, LoadOptions())
    with pytest.raises(ServingError, match="need `model_platform: lookup_table`"):
        check_export(write_table(tmp_path / "b/1", 1) / "1", "onnx", LoadOptions())
