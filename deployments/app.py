"""The Serve application: `import_path: deployments.app:build`."""

import os
from typing import Any

from ray import serve

from deployments import worker
from deployments.environment import RUN_FOLDER, WORKER_SETTINGS
from deployments.watcher.deployment import Watcher
from serving.config.server import ServerConfig


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has `models`, or `model_config_file`, and any flag by its name."""
    return application(ServerConfig.read(args))


def application(config: ServerConfig, admin_token: str = "") -> serve.Application:
    """It holds only the watcher, because Serve restarts a whole app when its `args` change."""
    actor: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    if RUN_FOLDER not in os.environ:
        actor["runtime_env"] = {"env_vars": WORKER_SETTINGS}  # Or reports over 4 MiB would fail.
    options = worker.OPTIONS | {
        "name": worker.WATCHER,
        "graceful_shutdown_timeout_s": config.shutdown_timeout_seconds + 30,
        "ray_actor_options": actor,
    }
    return serve.deployment(Watcher, **options).bind(config, admin_token)
