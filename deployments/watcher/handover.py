"""What a watcher leaves in Ray's key-value store for the next one. It ends with the cluster."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from deployments import ray_private
from serving.config.models import ModelConfig
from serving.lifecycle.manager import Manager


@dataclass
class Handover:
    manager: Manager
    configured: tuple[ModelConfig, ...]  # By flags or file. A reload RPC may have changed it since.
    paths_at_start: tuple[str, ...]


@cache
def _key(app: str) -> str:
    return f"{app}/{version('tenserve')}"  # Another release's classes may differ.


def recall(app: str) -> Handover | None:
    with suppress(pickle.UnpicklingError, AttributeError, ImportError):
        if data := ray_private.kv_get(_key(app)):
            state: Handover = pickle.loads(data)
            return state
    return None


def store(app: str, pickled: bytes) -> None:
    ray_private.kv_put(_key(app), pickled)


def forget(app: str) -> None:
    ray_private.kv_delete(_key(app))
