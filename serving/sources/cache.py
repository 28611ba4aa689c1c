"""A node's downloaded versions. Its replicas share the cache through file locks."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from serving.core.specs import Spec
from serving.errors import Code, ServingError, unusable
from serving.locks import locked
from serving.sources import bases, contents, reuse
from serving.sources.base import File, Source, open_source
from serving.storage import local_path, private_folder

_PARALLEL_DOWNLOADS = 8


def _unchanged_files(source: Source, spec: Spec) -> dict[str, File]:
    files = bases.all_files(source, spec.folder)
    if (
        contents.stamp(contents.used_files(files, spec.traits)) != spec.stamp
        and contents.fingerprint(source, spec.folder, files, spec.traits, {}) != spec.fingerprint
    ):
        raise ServingError(Code.ABORTED, "Its files changed while it was being loaded.")
    return files


@contextmanager
def staged(spec: Spec, cache: Path, limit: int) -> Iterator[Path]:
    """A local folder that holds the version."""
    source = open_source(spec.base_path)
    if root := local_path(spec.base_path):
        if not (root / spec.folder).exists():
            raise unusable(
                f"{root / spec.folder} is not on the node {os.uname().nodename}. On a cluster, a "
                "base path must be an object store, or a mount that every node has."
            )
        _unchanged_files(source, spec)
        yield root / spec.folder
        return
    key = f"{spec.base_path}\n{spec.folder}\n{spec.stamp}"
    entry = private_folder(cache) / hashlib.sha256(key.encode()).hexdigest()[:32]
    with ExitStack() as locks:
        try:
            _fill(entry, source, spec, limit, locks)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            evict(cache, 0)  # The disk is full before the cache is.
            _fill(entry, source, spec, limit, locks)
        yield entry


def _fill(entry: Path, source: Source, spec: Spec, limit: int, locks: ExitStack) -> None:
    locks.enter_context(locked(entry.with_suffix(".lock"), fcntl.LOCK_SH))
    with locked(entry.with_suffix(".download"), fcntl.LOCK_EX):
        if not entry.exists():
            files = _unchanged_files(source, spec)
            evict(entry.parent, limit - sum(file.size for file in files.values()))
            _download(source, spec, files, entry)
    os.utime(entry)


def _download(source: Source, spec: Spec, files: dict[str, File], entry: Path) -> None:
    partial = entry.with_suffix(".partial")

    def fetch(name: str) -> None:
        if {"", ".", ".."} & set(name.split("/")):
            raise unusable(f"The name {name!r} points outside its version.")
        if name not in folders:  # Some stores list a folder as an empty file.
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            if files[name].size:
                place = bases.locate(spec.folder, name, files[name])
                known = reuse.Known(entry.parent, spec.base_path, place, files[name])
                if not known.link_to(partial / name):
                    source.download(*place, partial / name)
                    downloaded[name] = known
            else:  # It may be the marker of an empty folder, which Azure lists but cannot give.
                (partial / name).touch()
            if (partial / name).stat().st_size != files[name].size:
                raise ServingError(Code.DATA_LOSS, f"The download of {name} was cut short.")

    downloaded: dict[str, reuse.Known] = {}
    folders = {str(parent) for name in files for parent in Path(name).parents}
    shutil.rmtree(partial, ignore_errors=True)
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        list(pool.map(fetch, files))
        _unchanged_files(source, spec)
        for name, known in downloaded.items():
            known.remember(partial / name)
        partial.rename(entry)
    finally:
        pool.shutdown(cancel_futures=True)
        shutil.rmtree(partial, ignore_errors=True)


def evict(cache: Path, limit: int) -> None:
    """Delete what no replica uses, oldest first, until the rest fits."""
    entries = []
    for lock in cache.glob("*.lock"):
        with suppress(FileNotFoundError):
            paths = [
                path for each in cache.glob(f"{lock.stem}*") for path in (each, *each.rglob("*"))
            ]
            stats = [path.stat() for path in paths]
            used_at = max((each.st_mtime for each in stats), default=0)  # Another may evict too.
            entries.append((used_at, sum(each.st_size for each in stats), lock))
    total = sum(size for _, size, _ in entries)
    for _, size, lock in sorted(entries):
        if total <= limit:
            break
        with suppress(BlockingIOError), locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(lock.with_suffix(".partial"), ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(lock.with_suffix("").rename(lock.with_suffix(".partial")))
            lock.with_suffix(".download").unlink(missing_ok=True)
            lock.unlink()
            total -= size
    reuse.forget_unused(cache)
