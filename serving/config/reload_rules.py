"""Where a reload RPC that has no admin token may point. A SavedModel is code."""

import os
from collections.abc import Iterator, Sequence

from serving.config.models import ModelConfig
from serving.errors import Code, ServingError, redact
from serving.sources.storage import local_path


def _canonical(url: str) -> str:
    path = local_path(url)
    return os.path.realpath(path) if path else url.rstrip("/")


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
    # Beside a bucket there are only other people's buckets.
    parents = {
        parent
        for path in at_start
        if not (parent := _canonical(path).rpartition("/")[0]).endswith(":/")
    }
    below = tuple(_canonical(root).rstrip("/") + "/" for root in roots)
    for url in set(_paths(new)) - set(_paths(current)):
        path = _canonical(url)
        # fsspec opens whatever follows `::`, and a store takes `..` for a name.
        misleading = "::" in url or ".." in url.split("/")
        if misleading or not (path.rpartition("/")[0] in parents or f"{path}/".startswith(below)):
            raise ServingError(
                Code.PERMISSION_DENIED,
                f"{redact(url)} is not beside a base path given at start. Add its folder to "
                "--reload_roots, or send the admin token.",
            )
