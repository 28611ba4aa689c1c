"""What a kind of storage implements, and the two that tenserve ships. See docs/extending.md."""

import base64
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from serving import plugins
from serving.errors import unusable
from serving.storage import connected, local_path, scheme

MAX_FILES = 100_000
_STAMPS = ("ETag", "etag", "generation", "md5Hash", "mtime", "LastModified", "created")


class File(NamedTuple):
    size: int
    stamp: str  # Changes when the content does: a time or an ETag.
    changed_at: float = 0.0  # When it was last written, if that is known.
    format_1_stamp: str = ""  # What state files of format 1 knew it by, if not by `stamp`.
    checksum: str = ""  # What the store says is its MD5, in hex, or its ETag.
    folder: str = ""  # If it lies in another version's.


class Source(Protocol):
    """Built from a base path. Each method raises if it cannot tell: it never guesses `empty`."""

    def children(self) -> list[str]:
        """The names in the base path."""

    def files(self, child: str) -> dict[str, File]:
        """Every file below a child, by its relative path."""

    def read(self, child: str, name: str) -> bytes: ...

    def download(self, child: str, name: str, target: Path) -> None: ...


class LocalSource:
    def __init__(self, base_path: str) -> None:
        self.root = local_path(base_path) or Path()

    def children(self) -> list[str]:
        return os.listdir(self.root)

    def folders(self) -> list[str]:
        with os.scandir(self.root) as entries:
            return [each.name for each in entries if each.is_dir()]

    def files(self, child: str) -> dict[str, File]:
        files: dict[str, File] = {}
        for name, file in self._walk(f"{self.root}/{child}", ""):
            files[name] = file
            if len(files) > MAX_FILES:
                raise unusable(f"It has more than {MAX_FILES} files.")
        return files

    def _walk(self, folder: str, prefix: str) -> Iterator[tuple[str, File]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from self._walk(entry.path, f"{prefix}{entry.name}/")
                elif entry.is_file():
                    stat = entry.stat()
                    yield (
                        prefix + entry.name,
                        File(stat.st_size, str(stat.st_mtime_ns), stat.st_ctime),
                    )

    def read(self, child: str, name: str) -> bytes:
        return (self.root / child / name).read_bytes()

    def download(self, child: str, name: str, target: Path) -> None:
        shutil.copyfile(self.root / child / name, target)

    def digest(self, child: str, name: str) -> str:
        with (self.root / child / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class FsspecSource:
    def __init__(self, base_path: str) -> None:
        self._url = base_path

    def children(self) -> list[str]:
        with connected(self._url) as (store, root):
            names = (name.rstrip("/") for name in store.ls(root, detail=False))
        return [name.rpartition("/")[2] for name in names if name != root]

    def folders(self) -> list[str]:
        with connected(self._url) as (store, root):
            names = [
                e["name"].rstrip("/")
                for e in store.ls(root, detail=True)
                if e["type"] == "directory"
            ]
        return [name.rpartition("/")[2] for name in names if name != root]

    def files(self, child: str) -> dict[str, File]:
        with connected(self._url) as (store, root):
            prefix, found = f"{root}/{child}/", store.find(f"{root}/{child}", detail=True)
        if not isinstance(found, dict):  # Azure's answer for a blob that is named like a version.
            return {}
        return {
            path.removeprefix(prefix): _file(info)
            for path, info in found.items()
            if path.startswith(prefix) and not path.endswith(("/", "_$folder$"))
        }

    def read(self, child: str, name: str) -> bytes:
        with connected(self._url) as (store, root):
            return bytes(store.cat_file(f"{root}/{child}/{name}"))

    def download(self, child: str, name: str, target: Path) -> None:
        with connected(self._url) as (store, root):
            # s3fs's parallel download does not resume a broken read, and holds up to 500 MiB.
            options = {"max_concurrency": 1} if "s3" in store.protocol else {}
            store.get_file(f"{root}/{child}/{name}", str(target), **options)


def _file(info: Mapping[str, Any]) -> File:
    """On GCS an etag changes with an object's metadata too, and its generation does not."""
    stamp = str(next((info[key] for key in _STAMPS if info.get(key)), ""))
    return File(
        info["size"],
        str(info.get("generation") or stamp),
        _written_at(info),
        stamp,
        _checksum(info),
    )


def _checksum(info: Mapping[str, Any]) -> str:
    """From GCS, Azure or S3."""
    md5 = base64.b64decode(info.get("md5Hash") or "") or (info.get("content_settings") or {}).get(
        "content_md5"
    )
    return bytes(md5).hex() if md5 else str(info.get("ETag") or "").strip('"')


def _written_at(info: Mapping[str, object]) -> float:
    times = (info.get(key) for key in ("LastModified", "last_modified", "ctime", "mtime"))
    return next((each.timestamp() for each in times if isinstance(each, datetime)), 0.0)


def open_source(base_path: str) -> Source:
    kind = scheme(base_path)
    if kind in plugins.installed("tenserve.sources"):
        source: Source = plugins.load("tenserve.sources", kind)(base_path)
        return source
    return FsspecSource(base_path)
