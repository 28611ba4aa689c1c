"""A private, trimmed Ray for one server: on loopback, with no outbound call."""

import os
import secrets
import sys
from pathlib import Path

from deployments.environment import ALL_CPUS, RUN_FOLDER, WORKER_SETTINGS
from serving import machine

_REQUIRED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Puts Ray's ports on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    **WORKER_SETTINGS,
}
_DEFAULTS = {
    "RAY_raylet_report_resources_period_milliseconds": "500",
    # A raylet that is ready before its own object store would wait a whole second.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    "RAY_enable_ray_event": "0",
    "RAY_preload_python_modules": "deployments.preload",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_maximum_gcs_destroyed_actor_cached_count": "20",
    "RAY_maximum_gcs_dead_worker_cached_count": "20",
    "RAY_ROTATION_MAX_BYTES": str(5 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Without huge pages, a 30 MB body spends a third of its time in page faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "OPENBLAS_NUM_THREADS": "1",
}
_FIRST_WORKERS = 4  # Serve's controller, the watcher, a gateway and a replica.


def prestarted_workers() -> int:
    """How many workers Ray should start with itself. It can start one for each CPU, or none."""
    cpus = machine.cpus()
    return cpus if cpus <= _FIRST_WORKERS and "RAY_OVERRIDE_RESOURCES" not in os.environ else 0


def prepare_environment(folder: Path, own_ray: bool) -> None:
    """Before Ray is imported."""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    # Ray puts the working directory on each worker's path, where a user's serving.py would win.
    os.chdir(folder)
    # The terminal is for our lines alone.
    log = os.open(folder / "ray.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    if own_ray:
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_REDIS_ADDRESS"):
            os.environ.pop(name, None)
        private = {
            RUN_FOLDER: str(folder),
            ALL_CPUS: " ".join(map(str, os.sched_getaffinity(0))),
            "RAY_enable_worker_prestart": "1" if prestarted_workers() else "0",
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        os.environ.update(_DEFAULTS | dict(os.environ) | _REQUIRED | private)
