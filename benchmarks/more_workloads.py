"""more_workloads.py DIR: a model that takes tf.Examples, and one with a large output."""

import base64
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2

from benchmarks.workloads import write_request


class Examples(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="x")])
    def predict(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        features = {
            "words": tf.io.FixedLenFeature([], tf.string),
            "values": tf.io.FixedLenFeature([16], tf.float32),
        }
        parsed = tf.io.parse_example(x, features)
        hashed = tf.strings.to_hash_bucket_fast(parsed["words"], 100)
        return {"y": tf.reduce_sum(parsed["values"], 1) + tf.cast(hashed, tf.float32)}


class LargeOutput(tf.Module):
    def __init__(self) -> None:
        self.row = tf.Variable(np.random.default_rng(0).random(100_000, np.float32))

    @tf.function(input_signature=[tf.TensorSpec([None, 1], tf.float32, name="x")])
    def predict(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"y": x * self.row}


def write_examples(folder: Path, model: Examples) -> None:
    rows = []
    for number in range(32):
        feature = {
            "words": {"bytes_list": {"value": [b"word %d" % number]}},
            "values": {"float_list": {"value": range(16)}},
        }
        rows.append(tf.train.Example(features={"feature": feature}).SerializeToString())
    instances = [{"b64": base64.b64encode(row).decode()} for row in rows]
    (folder / "request.json").write_text(json.dumps({"instances": instances}))
    request = predict_pb2.PredictRequest(
        model_spec={"name": "m"}, inputs={"x": tf.make_tensor_proto(rows)}
    )
    (folder / "request.grpc").write_bytes(
        request.ByteSize().to_bytes(5) + request.SerializeToString()
    )
    np.save(folder / "answer.npy", model.predict(rows)["y"].numpy())


if __name__ == "__main__":
    root, examples, large = Path(sys.argv[1]), Examples(), LargeOutput()
    tf.saved_model.save(examples, str(root / "examples/model/1"), signatures=examples.predict)
    write_examples(root / "examples", examples)
    tf.saved_model.save(large, str(root / "large-output/model/1"), signatures=large.predict)
    write_request(root / "large-output", np.float32([[2]]))
