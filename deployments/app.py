"""The Serve application: `import_path: deployments.app:build`."""

import os
from typing import Any

import ray
from ray import serve

from deployments import ray_private, worker
from deployments.environment import RUN_FOLDER, WORKER_SETTINGS
from deployments.watcher import Watcher
from serving.config.server import ServerConfig


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has `models`, or `model_config_file`, and any flag by its name."""
    return application(ServerConfig.read(args))


def application(config: ServerConfig, admin_token_digest: bytes = b"") -> serve.Application:
    """It holds only the watcher, because Serve restarts a whole app when its `args` change."""
    ray_private.check()
    actor: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    if RUN_FOLDER not in os.environ:
        # Serve passes the app's runtime_env only to a deployment that has none.
        given = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
        actor["runtime_env"] = given | {"env_vars": given.get("env_vars", {}) | WORKER_SETTINGS}
    options = worker.OPTIONS | {
        "name": worker.WATCHER,
        "graceful_shutdown_timeout_s": config.shutdown_timeout_seconds + 30,
        "ray_actor_options": actor,
    }
    return serve.deployment(Watcher, **options).bind(config, admin_token_digest)
