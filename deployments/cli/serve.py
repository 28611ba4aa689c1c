"""`tenserve serve`: check what can be checked at once, start the app, show its log, stop it."""

import fcntl
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from deployments import environment
from deployments.cli import embedded
from deployments.cli.preflight import check_models, check_tls
from deployments.cli.supervise import Parent, supervise
from serving import logs
from serving.config.server import ServerConfig
from serving.config.settings import Listener, digest, read_settings
from serving.errors import CANNOT_START, ServingError, describe
from serving.gateway.net import listeners
from serving.logs import logger


def serve(config: ServerConfig, patient: bool, warnings: list[str]) -> int:
    """`patient`: wait for a base path that is missing, as TensorFlow Serving does."""
    logs.configure(config.log_format, os.fdopen(os.dup(sys.stderr.fileno()), "w"))
    for warning in warnings:
        logger.warning("%s", warning)
    reserved = [] if config.ray_address else listeners.reserve(Listener.of(config))
    folder = Path(tempfile.mkdtemp(prefix="", dir=environment.user_folder()))
    leftovers, token = [folder], ""
    if config.grpc_socket_path and not config.ray_address:
        leftovers.append(Path(config.grpc_socket_path))
    if config.rest_api_port and not config.admin_token_file:
        path = environment.token_file(config.rest_api_port)
        if token := _new_token(path):
            leftovers.append(path)
    code = supervise(partial(_run, config, patient, folder, token), leftovers)
    for each in reserved:
        each.close()
    return code


def _new_token(path: Path) -> str:
    """The file stays locked while this process lives: its port may not be open yet."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.warning("Another server has %s. Admin writes here need --admin_token_file.", path)
        return ""
    token = secrets.token_urlsafe(32)
    path.write_text(token + "\n")
    return token


def _run(
    config: ServerConfig,
    patient: bool,
    folder: Path,
    token: str,
    parent: Parent,
    end: Callable[..., None],
) -> None:
    started, stop = threading.Event(), threading.Event()

    def obey() -> None:
        if parent.wait() and started.is_set():
            stop.set()
            threading.Timer(config.shutdown_timeout_seconds + 30, end, [0]).start()
            parent.wait()  # A second signal does not wait for calls.
        end(0)

    threading.Thread(target=obey, daemon=True).start()
    try:
        # Here, and not before the fork, because reading a URL starts threads.
        settings = read_settings(config)
        check_tls(settings.secrets)
        check_models(settings, patient)
        logger.info("Joining Ray" if config.ray_address else "Starting Ray")
        embedded.prepare_environment(folder, not config.ray_address)
        from deployments.cli import running  # Imports Ray, which reads the environment.

        running.run(settings, folder, digest(token.encode()) if token else b"", started, stop, end)
        logger.info("Stopped")
    except ServingError as error:
        end(CANNOT_START, error.message)
    except Exception as error:
        end(CANNOT_START, describe(error))
    end(0)
