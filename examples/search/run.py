"""python examples/search/run.py: serve four models as one, and swap them all together.

Each release has an encoder with new weights, so its vectors fit only its own table of items.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

HERE, TENSERVE = Path(__file__).parent, Path(sys.executable).with_name("tenserve")
QUERY = '{"instances": ["green rain boots"]}'


class Encoder(tf.Module):
    def __init__(self, seed: int) -> None:
        self.words = tf.Variable(np.random.default_rng(seed).normal(size=(4096, 64)).astype("f"))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(self, text: tf.Tensor) -> dict[str, tf.Tensor]:
        ids = tf.strings.to_hash_bucket_fast(tf.strings.split(text), 4096)
        return {"vectors": tf.math.l2_normalize(tf.reduce_sum(tf.gather(self.words, ids), 1), 1)}


class Ranker(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None, 64])] * 2)
    def serve(self, queries: tf.Tensor, items: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"scores": tf.matmul(queries, items, transpose_b=True)}


def release(root: Path, number: int) -> None:
    """Publish the parts, and then the model that names them."""
    encoder, ranker, titles = (
        Encoder(number),
        Ranker(),
        (HERE / "titles.txt").read_text().splitlines(),
    )
    with tempfile.TemporaryDirectory() as folder:
        exports = {name: Path(folder, name) for name in ("encoder", "ranker", "items", "search")}
        tf.saved_model.save(encoder, str(exports["encoder"]), encoder.serve)
        tf.saved_model.save(ranker, str(exports["ranker"]), ranker.serve)
        exports["items"].mkdir()
        vectors = encoder.serve(titles)["vectors"]
        np.savez(exports["items"] / "table.npz", keys=np.arange(len(titles)), values=vectors)
        shutil.copytree(HERE, exports["search"], ignore=shutil.ignore_patterns("run.py"))
        uses = f"uses: {{encoder: {number}, items: {number}, ranker: {number}}}\n"
        (exports["search"] / "model.yaml").write_text(uses)
        for name, export in exports.items():
            subprocess.run([TENSERVE, "publish", export, root / name], check=True)


def models(root: Path) -> list[dict[str, object]]:
    settings = {
        "encoder": {},
        "ranker": {},
        "items": {"model_platform": "lookup_table", "shards": 2},
        "search": {"model_platform": "python"},
    }
    return [{"name": name, "base_path": str(root / name), **own} for name, own in settings.items()]


def main(root: Path) -> None:
    (root / "models.json").write_text(json.dumps({"models": models(root)}))
    release(root, 1)
    flags = f"--model_config_file={root}/models.json", f"--state_dir={root}/state"
    with subprocess.Popen([TENSERVE, "serve", *flags]) as server:
        try:
            for number in (1, 2):
                if number > 1:
                    release(root, number)
                subprocess.run([TENSERVE, "wait", "search", f"--version={number}"], check=True)
                subprocess.run([TENSERVE, "predict", "search", QUERY], check=True)
            subprocess.run([TENSERVE, "status"], check=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
