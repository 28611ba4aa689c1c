"""What the watcher, gateways and replicas share as Serve deployments."""

import os
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import ray_private
from deployments.environment import RUN_FOLDER, server_cpus
from serving import priority

WATCHER, GATEWAY, REPLICA = "Watcher", "Gateway", "Replica"
OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # Gateways bound the queues, in count and in bytes.
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}


def prepare() -> None:
    if RUN_FOLDER in os.environ:
        ray_private.bind_handles_to_loopback()
        priority.move_process(os.getpid(), server_cpus())


def connect(deployment: str, app: str) -> DeploymentHandle[Any]:
    """Does not wait for Serve's controller, which may be away."""
    return ray_private.unchecked_handle(deployment, app)
