"""A Ray Serve deployment as Serve's own tutorials write one, answering REST predict."""

import argparse
import base64
import os
import secrets
from typing import Any


def plain_serve(path: str, batching: bool) -> None:
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Or Ray would write one into HOME.
    from ray import serve

    from deployments.ray_private import init_without_helpers

    @serve.deployment(max_ongoing_requests=64)
    class Model:
        def __init__(self) -> None:
            import tensorflow as tf

            self.tf, self.model = tf, tf.saved_model.load(path)

        def run(self, rows: list[Any]) -> list[Any]:
            if isinstance(rows[0], dict):
                rows = [base64.b64decode(row["b64"]) for row in rows]
            (y,) = self.model.signatures["serving_default"](x=self.tf.constant(rows)).values()
            return y.numpy().tolist()

        @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.001)
        async def joined(self, requests: list[Any]) -> list[Any]:
            return [[row] for row in self.run([rows[0] for rows in requests])]

        async def __call__(self, request: Any) -> dict[str, Any]:
            rows = (await request.json())["instances"]
            return {"predictions": await self.joined(rows) if batching else self.run(rows)}

    init_without_helpers(address="local", log_to_driver=False)
    serve.start(http_options={"port": 8501})
    serve.run(Model.bind(), blocking=True, logging_config={"enable_access_log": False})


if __name__ == "__main__":
    flags = argparse.ArgumentParser()
    flags.add_argument("--model_base_path")
    flags.add_argument("--enable_batching", action="store_true")
    args, _ = flags.parse_known_args()
    plain_serve(f"{args.model_base_path}/1", args.enable_batching)
