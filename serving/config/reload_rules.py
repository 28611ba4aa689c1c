"""Where a reload RPC that has no admin token may point. A SavedModel is code."""

import os
import stat
from collections.abc import Iterator, Sequence

from serving.config.models import ModelConfig
from serving.errors import Code, ServingError, redact
from serving.storage import local_path


def _canonical(url: str) -> str:
    path = local_path(url)
    return os.path.realpath(path) if path else url.rstrip("/")


def _is_open_to_all(path: str) -> bool:
    return os.path.exists(path) and bool(os.stat(path).st_mode & stat.S_IWOTH)


def _parent(path: str) -> str | None:
    """None for one with other people's files: the root, all buckets, or a folder like /tmp."""
    parent = path.rpartition("/")[0]
    return None if not parent or parent.endswith(":/") or _is_open_to_all(parent) else parent


def _paths(models: Sequence[ModelConfig]) -> Iterator[str]:
    for model in models:
        yield model.base_path
        if model.logging_config:
            yield model.logging_config.log_collector_config.filename_prefix


def check_paths(
    new: Sequence[ModelConfig],
    current: Sequence[ModelConfig],
    at_start: Sequence[str],
    roots: Sequence[str],
) -> None:
    parents = {_parent(_canonical(path)) for path in at_start} - {None}
    below = tuple(_canonical(root).rstrip("/") + "/" for root in roots)
    for url in set(_paths(new)) - set(_paths(current)):
        path = _canonical(url)
        # fsspec opens whatever follows `::`, and a store takes `..` for a name.
        misleading = "::" in url or ".." in url.split("/")
        beside = _parent(path) in parents and not _is_open_to_all(path)
        if misleading or not (beside or f"{path}/".startswith(below)):
            raise ServingError(
                Code.PERMISSION_DENIED,
                f"{redact(url)} is not in a private folder with a base path given at start. "
                "Add its folder to --reload_roots, or send the admin token.",
            )
