"""What the watcher, gateways and replicas share as Serve deployments."""

import asyncio
import os
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import ray_private
from deployments.environment import RUN_FOLDER, server_cpus
from serving import logs, priority
from serving.errors import Code, ServingError

WATCHER, GATEWAY, REPLICA = "Watcher", "Gateway", "Replica"
OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # Gateways bound the queues, in count and in bytes.
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}


def prepare(log_format: str = "text") -> None:
    logs.configure(log_format)
    if RUN_FOLDER in os.environ:
        ray_private.bind_handles_to_loopback()
        priority.move_process(os.getpid(), server_cpus())


def connect(deployment: str, app: str) -> DeploymentHandle[Any]:
    """Does not wait for Serve's controller, which may be away."""
    return ray_private.unchecked_handle(deployment, app)


class WatcherClient:
    """Calls a method of an app's watcher, by its name. Raises only ServingError."""

    def __init__(self, app: str) -> None:
        self._ask = connect(WATCHER, app).options(method_name="ask")

    async def __call__(self, method: str, *arguments: Any, seconds: float = 30) -> Any:
        try:
            answer = await asyncio.wait_for(self._ask.remote(method, *arguments), seconds)
        except Exception as error:
            text = "The watcher is away. Try again shortly."
            raise ServingError(Code.UNAVAILABLE, text) from error
        if isinstance(answer, ServingError):
            raise answer
        return answer
