"""A server's life on Ray, as the command that started it sees it."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import ray
from ray import serve

from deployments import ray_private, worker
from deployments.app import application
from deployments.cli import embedded
from serving.config.settings import Settings
from serving.errors import ServingError, unusable
from serving.logs import logger

APP = "tenserve"
_TRIM_SECONDS = 30.0


def run(
    settings: Settings,
    folder: Path,
    token_digest: bytes,
    started: threading.Event,
    stop: threading.Event,
    end: Callable[..., None],
) -> None:
    """Sets `started` once there is something to stop with care, and returns after `stop`."""
    config = settings.config
    ray_private.check()
    if config.ray_address:
        ray.init(address=config.ray_address, log_to_driver=False)
        if APP in serve.status().applications:
            raise unusable(
                f"This cluster has an app named {APP}. Delete it, or use `serve deploy`."
            )
    else:
        ray_private.init_without_helpers(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=80 << 20,
            _temp_dir=str(folder),
        )
        threading.Thread(target=_look_after_ray, args=(folder, end), daemon=True).start()
    serve.start(proxy_location="Disabled")
    ray_private.run_apps(
        [
            serve.RunTarget(
                application(config, token_digest), APP, None, worker.OPTIONS["logging_config"]
            )
        ]
    )
    try:
        asyncio.new_event_loop().run_until_complete(_follow(settings, started, stop))
    finally:
        if config.ray_address:
            serve.delete(APP)


def _look_after_ray(folder: Path, end: Callable[..., None]) -> None:
    trimmed = time.monotonic()
    while ray_private.core_is_alive():
        time.sleep(1)
        with suppress(ChildProcessError):  # Orphans come to this process.
            while (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ) and ray_private.core_is_alive():
                os.waitpid(ended.si_pid, 0)
        if time.monotonic() - trimmed > _TRIM_SECONDS:
            trimmed = time.monotonic()
            embedded.trim_logs(folder)
    end(1)


async def _follow(settings: Settings, started: threading.Event, stop: threading.Event) -> None:
    config, listening, awaited = settings.config, False, None
    watcher = worker.WatcherClient(APP)
    if config.ray_address:
        started.set()
    else:
        stopping = asyncio.create_task(_pass_on(stop, watcher))
        stopping.add_done_callback(asyncio.Task.exception)
    while not (stop.is_set() and config.ray_address):
        try:
            if stop.is_set():
                await watcher("stop", seconds=5)  # The first may have been lost.
            lines, gateway, waiting, saved = await watcher("progress", listening, seconds=5)
        except ServingError:
            _check_deployed()
            continue
        for line in lines:
            logger.log(line.level, "%s", line.text, extra={"fields": line.fields})
        if gateway and gateway.problem and not listening:
            raise unusable(gateway.problem)
        if gateway and gateway.listening and not listening:
            listening = True
            _announce(settings)
        if gateway:
            started.set()
        if config.wait_for_models and waiting and waiting != awaited:
            logger.info(
                "The ports open when these have a version available: %s", ", ".join(waiting[:20])
            )
        awaited = waiting
        if stop.is_set() and saved and (not gateway or gateway.stopped):
            return


async def _pass_on(stop: threading.Event, watcher: worker.WatcherClient) -> None:
    await asyncio.to_thread(stop.wait)
    await watcher("stop", seconds=5)


def _check_deployed() -> None:
    app = serve.status().applications.get(APP)
    if app is None:
        raise unusable(f"The app {APP} was deleted.")
    if app.status == "DEPLOY_FAILED":
        text = " ".join(each.message for each in app.deployments.values()).strip()
        raise unusable(f"The watcher could not start: {(text.splitlines() or [app.message])[-1]}")


def _announce(settings: Settings) -> None:
    config, secrets = settings.config, settings.secrets
    host = f"[{config.host}]" if ":" in config.host else config.host
    if config.rest_api_port:
        root = f"http{'s' * bool(secrets.rest_tls)}://{host}:{config.rest_api_port}"
        logger.info("REST at %s/v1/models/NAME, and a status page at %s/ui", root, root)
    if config.port:
        logger.info("gRPC at %s:%d%s", host, config.port, " with TLS" * bool(secrets.grpc_tls))
    if config.grpc_socket_path:
        logger.info("gRPC at unix:%s", config.grpc_socket_path)
    if config.wait_for_models:  # Launchers wait for these words of TensorFlow Serving's.
        logger.info("Running gRPC ModelServer at %s:%d ...", host, config.port)
        if config.rest_api_port:
            logger.info("Exporting HTTP/REST API at:localhost:%d ...", config.rest_api_port)
        logger.info("Entering the event loop ...")
