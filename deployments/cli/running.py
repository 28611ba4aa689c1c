"""Deploys the server's app, on a Ray of its own or on a cluster."""

import asyncio
import threading
import time
from pathlib import Path

import ray
from ray import serve

from deployments import ray_private, watcher_calls, worker
from deployments.app import application
from deployments.cli import embedded
from deployments.cli.follow import Following, follow, stop_when_asked
from deployments.cli.supervise import Child
from serving.config.server import ServerConfig
from serving.core.progress import Progress
from serving.errors import ServingError, unusable

APP = "tenserve"


def start_on_own_ray(config: ServerConfig, folder: Path, token_digest: bytes) -> None:
    """Returns once the watcher runs."""
    ray_private.check()
    ray_private.init_without_helpers(
        address="local",
        num_cpus=embedded.prestarted_workers() or None,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=80 << 20,
        _temp_dir=str(folder),
    )
    _deploy(config, token_digest)
    while not (folder / watcher_calls.SOCKET).exists():
        _check_deployed()
        time.sleep(0.3)


def run_on_cluster(
    config: ServerConfig,
    token_digest: bytes,
    following: Following,
    child: Child,
    deployed: threading.Event,
) -> None:
    """Returns after a stop signal, once the app is deleted."""
    ray_private.check()
    ray.init(address=config.ray_address, log_to_driver=False)
    if APP in serve.status().applications:
        raise unusable(f"This cluster has an app named {APP}. Delete it, or use `serve deploy`.")
    _deploy(config, token_digest)
    deployed.set()
    try:
        stop = stop_when_asked(child, following.stop_seconds)
        asyncio.new_event_loop().run_until_complete(_follow_until(following, stop))
    finally:
        serve.delete(APP)


async def _follow_until(following: Following, stop: threading.Event) -> None:
    watcher = worker.watcher_client(APP)

    async def ask(announced: bool) -> Progress:
        try:
            progress: Progress = await watcher("progress", announced, seconds=5)
        except ServingError:
            _check_deployed()
            return Progress()
        return progress

    jobs = follow(following, ask), asyncio.to_thread(stop.wait)
    ended, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when="FIRST_COMPLETED")
    ended.pop().result()


def _deploy(config: ServerConfig, token_digest: bytes) -> None:
    serve.start(proxy_location="Disabled")
    app = application(config, token_digest)
    ray_private.run_apps([serve.RunTarget(app, APP, None, worker.OPTIONS["logging_config"])])


def _check_deployed() -> None:
    app = serve.status().applications.get(APP)
    if app is None:
        raise unusable(f"The app {APP} was deleted.")
    if app.status == "DEPLOY_FAILED":
        text = " ".join(each.message for each in app.deployments.values()).strip()
        raise unusable(f"The watcher could not start: {(text.splitlines() or [app.message])[-1]}")
