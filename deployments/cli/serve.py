"""`tenserve serve`: check what can be checked at once, start the app, show its log, stop it."""

import fcntl
import os
import secrets
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

from deployments import environment
from deployments.cli import embedded, monitor
from deployments.cli.follow import Following
from deployments.cli.preflight import check_models, check_tls
from deployments.cli.supervise import Child, supervise
from serving import logs
from serving.config.server import ServerConfig
from serving.config.settings import Listener, Settings, digest, read_settings
from serving.gateway.net import listeners
from serving.logs import logger


def serve(config: ServerConfig, patient: bool, warnings: list[str]) -> int:
    """`patient`: wait for a base path that is missing, as TensorFlow Serving does."""
    log = os.dup(sys.stderr.fileno())
    logs.configure(config.log_format, os.fdopen(log, "w"))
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
    code = supervise(partial(_run, config, patient, folder, token, log), leftovers)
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
    config: ServerConfig, patient: bool, folder: Path, token: str, log: int, child: Child
) -> None:
    deployed = threading.Event()

    def end_at_once() -> None:
        child.wait()
        if not deployed.is_set():
            child.end(0)

    threading.Thread(target=end_at_once, daemon=True).start()
    # Here, and not before the fork, because reading a URL starts threads.
    settings = read_settings(config)
    check_tls(settings.secrets)
    check_models(settings, patient)
    logger.info("Joining Ray" if config.ray_address else "Starting Ray")
    embedded.prepare_environment(folder, not config.ray_address)
    from deployments import preload  # noqa: F401  Imports Ray, which reads the environment.
    from deployments.cli import running

    token_digest = digest(token.encode()) if token else b""
    following = Following(
        _announcement(settings), config.wait_for_models, config.shutdown_timeout_seconds + 30
    )
    if config.ray_address:
        return running.run_on_cluster(config, token_digest, following, child, deployed)
    running.start_on_own_ray(config, folder, token_digest)
    monitor.become(monitor.Handover(child, following, folder, log, config.log_format))


def _announcement(settings: Settings) -> list[str]:
    config, secrets, lines = settings.config, settings.secrets, []
    host = f"[{config.host}]" if ":" in config.host else config.host
    if config.rest_api_port:
        root = f"http{'s' * bool(secrets.rest_tls)}://{host}:{config.rest_api_port}"
        lines.append(f"REST at {root}/v1/models/NAME, and a status page at {root}/ui")
    if config.port:
        lines.append(f"gRPC at {host}:{config.port}{' with TLS' * bool(secrets.grpc_tls)}")
    if config.grpc_socket_path:
        lines.append(f"gRPC at unix:{config.grpc_socket_path}")
    if config.wait_for_models:  # Launchers wait for these words of TensorFlow Serving's.
        lines.append(f"Running gRPC ModelServer at {host}:{config.port} ...")
        if config.rest_api_port:
            lines.append(f"Exporting HTTP/REST API at:localhost:{config.rest_api_port} ...")
        lines.append("Entering the event loop ...")
    return lines
