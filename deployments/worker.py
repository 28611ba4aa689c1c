"""What the watcher, gateways and replicas share as Serve deployments."""

import io
import logging
import os
import sys
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import ray_private
from deployments.environment import RUN_FOLDER, node_folder, server_cpus
from deployments.watcher_calls import WatcherClient, by_socket
from serving import logs, priority

WATCHER, GATEWAY, REPLICA = "Watcher", "Gateway", "Replica"
OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # Gateways bound the queues, in count and in bytes.
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}


class _ServeLog(io.TextIOBase):
    """Writes to the replica's file, which Ray's dashboard shows, whatever Serve's log level."""

    def __init__(self) -> None:
        self._logger = logging.getLogger("ray.serve.tenserve")
        self._logger.setLevel(logging.INFO)

    def write(self, text: str) -> int:
        self._logger.info("%s", text.rstrip("\n"))
        return len(text)


def prepare(log_format: str = "text") -> None:
    # Serve drops what goes to sys.stderr. `serve run` shows what goes to the real one.
    streams: list[Any] = [sys.__stderr__]
    if RUN_FOLDER in os.environ:
        ray_private.bind_handles_to_loopback()
        priority.move_process(os.getpid(), server_cpus())
    else:
        streams.append(_ServeLog())
    logs.configure(log_format, *streams)


def connect(deployment: str, app: str) -> DeploymentHandle[Any]:
    """Does not wait for Serve's controller, which may be away."""
    return ray_private.unchecked_handle(deployment, app)


def watcher_client(app: str) -> WatcherClient:
    if RUN_FOLDER in os.environ:
        return WatcherClient(partial(by_socket, node_folder()))
    return WatcherClient(connect(WATCHER, app).options(method_name="ask").remote)
