"""Copies an export into a base path as a new version, which a server sees whole or not at all."""

import errno
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from fsspec.callbacks import Callback

from serving.errors import Code, ServingError, redact, unusable
from serving.loaders.base import LoadOptions, guess_platform, inspect_files
from serving.sources.arrival import MANIFEST, UPLOADING, manifest
from serving.sources.base import LocalSource, open_source
from serving.sources.scan import explain_mistake, version_folders
from serving.storage import create_once, local_path, open_store

Progress = Callable[[int], object]  # Told of each further number of bytes.


def export_files(export: Path) -> dict[str, int]:
    """Their sizes."""
    if not export.is_dir():
        raise unusable(explain_mistake(str(export), ()) or f"{export} is not a folder.")
    files = LocalSource(str(export)).files(".")
    return {name: file.size for name, file in files.items() if name != MANIFEST}


def check_export(export: Path, platform: str | None, options: LoadOptions) -> dict[str, int]:
    """The sizes of its files. With no platform, those tell it."""
    sizes = export_files(export)
    platform = platform or guess_platform(sizes) or "tensorflow"
    inspect_files(platform, sizes, lambda name: (export / name).read_bytes(), options)
    return sizes


def taken_versions(base_path: str) -> dict[int, str]:
    try:
        children = open_source(base_path).children()
    except FileNotFoundError:
        return {}
    if mistake := explain_mistake(redact(base_path), children):
        raise unusable(mistake)
    return version_folders(children)


def _free_numbers(base_path: str, version: int | None) -> Iterator[int]:
    taken = taken_versions(base_path)
    if version is None:
        yield from count(max(taken, default=0) + 1)
    elif version not in taken:
        yield version
    raise ServingError(Code.ALREADY_EXISTS, f"{redact(base_path)} has a version {version} already.")


def publish(
    export: Path, sizes: dict[str, int], base_path: str, version: int | None, progress: Progress
) -> int:
    numbers = _free_numbers(base_path, version)
    if root := local_path(base_path):
        return _publish_locally(export, sizes, root, numbers, progress)
    return _upload(export, sizes, base_path, numbers, progress)


def _publish_locally(
    export: Path, sizes: dict[str, int], root: Path, numbers: Iterator[int], progress: Progress
) -> int:
    number, draft = next(numbers), root / f".publishing-{uuid.uuid4().hex}"
    try:
        for name, size in sizes.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(export / name, draft / name)
            progress(size)
        (draft / MANIFEST).write_bytes(manifest(sizes))
        while True:
            try:
                draft.rename(root / str(number))
                return number
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                number = next(numbers)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _upload(
    export: Path, sizes: dict[str, int], base_path: str, numbers: Iterator[int], progress: Progress
) -> int:
    """Object stores cannot rename. A marker that only one writer can create claims the number."""
    store, root = open_store(base_path)
    for number in numbers:
        marker = f"{root}/{number}/{UPLOADING}"
        if create_once(store, marker, b"uploading\n"):
            # A quicker publisher may have come and gone since the listing.
            if open_source(base_path).files(str(number)).keys() <= {UPLOADING}:
                break
            store.rm_file(marker)
    try:
        for name in sizes:
            store.put_file(str(export / name), f"{root}/{number}/{name}", callback=_Bytes(progress))
        store.pipe_file(f"{root}/{number}/{MANIFEST}", manifest(sizes))
    except BaseException:
        with suppress(Exception):  # If the store is gone, the marker keeps the rest from loading.
            for name in open_source(base_path).files(str(number)).keys() - {UPLOADING}:
                store.rm_file(f"{root}/{number}/{name}")
            store.rm_file(marker)
        raise
    store.rm_file(marker)
    return number


class _Bytes(Callback):  # type: ignore[misc]
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._told = progress, 0

    def call(self, *_: object, **__: object) -> None:
        self._progress(self.value - self._told)
        self._told = self.value
