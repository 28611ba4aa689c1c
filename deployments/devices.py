"""Which GPUs a replica sees. Runs before TensorFlow is imported."""

import fcntl
import os
from pathlib import Path

from deployments import ray_private
from serving.locks import held_files, locked


def choose_gpus(host: str, gpus: float, spread: bool, folder: Path) -> str:
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave them all visible.
    elif spread:
        os.environ["CUDA_VISIBLE_DEVICES"] = _least_used(host, ray_private.node_gpus(), folder)
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def _least_used(host: str, gpus: list[str], folder: Path) -> str:
    """Ray packs small shares onto one GPU. File locks, which end with the process, spread them."""
    folder.mkdir(exist_ok=True)
    with locked(folder / "choosing", fcntl.LOCK_EX):
        users = [path.name.split(" ")[:2] for path in held_files(folder, "* *")]
        gpu = min(
            gpus, key=lambda each: (users.count([each, host]), sum(u[0] == each for u in users))
        )
        fcntl.flock(os.open(folder / f"{gpu} {host} {os.getpid()}", os.O_CREAT), fcntl.LOCK_EX)
    return gpu
