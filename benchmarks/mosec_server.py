"""mosec, answering REST predict: with tenserve's engine, fast JSON, and a worker for each core."""

import argparse
import base64
import os
import sys
from pathlib import Path
from typing import Any

import mosec
import numpy as np
import orjson
import simdjson

from serving.core.tensors import example_tensor
from serving.loaders.base import LoadOptions, find_loader


class Model(mosec.Worker):
    def __init__(self) -> None:
        self.servable = find_loader("tensorflow").load(Path(os.environ["MODEL"]), LoadOptions())
        signature = self.servable.signatures["serving_default"]
        self.spec, self.outputs = signature.inputs["x"], signature.output_names
        if self.spec.dtype.kind == "f":
            self.servable.optimize(
                [("serving_default", {"x": example_tensor(self.spec)}, self.outputs)]
            )
        self.parser = simdjson.Parser()

    def deserialize(self, data: bytes) -> Any:
        if self.spec.dtype.kind != "f":
            return np.array(
                [base64.b64decode(row["b64"]) for row in orjson.loads(data)["instances"]], object
            )
        values = np.frombuffer(self.parser.parse(data)["instances"].as_buffer(of_type="d"))
        return values.astype("f").reshape(-1, *self.spec.shape[1:])

    def run(self, x: Any) -> Any:
        return self.servable.run("serving_default", {"x": x}, self.outputs)[self.outputs[0]]

    def forward(self, data: Any) -> Any:
        if not isinstance(data, list):
            return self.run(data)
        return np.split(self.run(np.concatenate(data)), len(data))

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps({"predictions": data}, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    flags = argparse.ArgumentParser()
    flags.add_argument("--model_base_path")
    flags.add_argument("--enable_batching", action="store_true")
    args, _ = flags.parse_known_args()
    os.environ["MODEL"] = f"{args.model_base_path}/1"
    sys.argv[1:] = "--port=8501", "--address=127.0.0.1", "--log-level=error", "--timeout=30000"
    server, size = mosec.Server(), 32 if args.enable_batching else 1
    server.append_worker(
        Model,
        num=os.cpu_count(),
        max_batch_size=size,
        max_wait_time=1,
        route="/v1/models/m:predict",
    )
    server.run()
