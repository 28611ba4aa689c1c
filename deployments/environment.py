"""Environment variables, and the private folder, of tenserve's processes."""

import hashlib
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import serving
from serving.storage import private_folder

# Set only where tenserve started its own Ray, which listens on loopback alone.
RUN_FOLDER = "TENSERVE_RUN_FOLDER"
# Set with it: the CPUs that the command was given. Ray may start a worker on one fewer.
ALL_CPUS = "TENSERVE_ALL_CPUS"

# Read when a process imports Ray Serve or TensorFlow, so they are set from outside.
WORKER_SETTINGS = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE": "0",
}


def server_cpus() -> set[int]:
    """Empty on a Ray that tenserve did not start."""
    return set(map(int, os.environ.get(ALL_CPUS, "").split()))


def user_folder() -> Path:
    """Short, because a Unix socket's path may have only 107 bytes."""
    root = tempfile.gettempdir()
    return private_folder(Path(root if len(root) < 12 else "/tmp", f"tenserve-{os.getuid()}"))


def node_folder() -> Path:
    """For sockets, locks and the cache."""
    return Path(os.environ[RUN_FOLDER]) if RUN_FOLDER in os.environ else user_folder()


def gateway_sockets(app: str, node: str) -> Path:
    """What the paths of the sockets of an app's gateways on this node start with."""
    return node_folder() / hashlib.sha256(f"{app} {node}".encode()).hexdigest()[:12]


def token_file(rest_port: int) -> Path:
    return user_folder() / f"admin-token-{rest_port}"


def release() -> str:
    """Differs between any two builds of tenserve, so that an upgrade replaces its processes."""
    digest = hashlib.sha256()
    for package in (Path(serving.__file__).parent, Path(__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{version('tenserve')}+{digest.hexdigest()[:8]}"
