"""Which GPUs a replica sees. Runs before TensorFlow is imported."""

import fcntl
import hashlib
import os
from pathlib import Path

from deployments import ray_private
from serving.core.reports import Assignment
from serving.locks import held_files, locked


def choose_gpus(given: Assignment, folder: Path) -> str:
    if not given.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave them all visible.
    elif given.spread_gpus:
        model = next((spec.model for spec in given.own.values()), given.host)
        os.environ["CUDA_VISIBLE_DEVICES"] = claim_gpu(
            ray_private.node_gpus(), given.host, model, folder
        )
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def claim_gpu(gpus: list[str], host: str, model: str, folder: Path) -> str:
    """Ray packs small shares onto one GPU. File locks, which end with the process, spread them.

    Other models count before versions of this one, which are most often on their way out.
    """
    folder.mkdir(exist_ok=True)
    model = hashlib.sha256(model.encode()).hexdigest()[:12]
    with locked(folder / "choosing", fcntl.LOCK_EX):
        claims = [path.name.split(" ") for path in held_files(folder, "* * * *")]

        def use(gpu: str) -> tuple[int, int, int]:
            on_it = [
                (its_host, its_model)
                for its_gpu, its_host, its_model, _ in claims
                if its_gpu == gpu
            ]
            return on_it.count((host, model)), len({m for _, m in on_it} - {model}), len(on_it)

        gpu = min(gpus, key=use)
        claim = folder / f"{gpu} {host} {model} {os.getpid()}"
        fcntl.flock(os.open(claim, os.O_CREAT), fcntl.LOCK_EX)
    return gpu
