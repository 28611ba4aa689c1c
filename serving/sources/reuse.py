"""Lets a version in the cache share the files that another has brought, by hard links."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from serving.sources.base import File

_FOLDER = "files"
# The parts in which common tools upload to S3, in MiB.
_PART_SIZES = 50, 8, 16, 5, 10, 15, 32, 64, 100, 128


class Known:
    """One file of a base path, by its place and, if its store gives a checksum, by its contents."""

    def __init__(self, cache: Path, base_path: str, place: tuple[str, str], file: File) -> None:
        def link(*key: object) -> Path:
            return cache / _FOLDER / hashlib.sha256(repr((base_path, key)).encode()).hexdigest()

        self._checksum = file.checksum
        self._by_place = link(place, file[:3]) if file.stamp else None
        self._by_content = link(file.size, file.checksum) if file.checksum else None

    def link_to(self, target: Path) -> bool:
        for known in filter(None, (self._by_place, self._by_content)):
            with suppress(OSError):
                os.link(known, target)
                return True
        return False

    def remember(self, path: Path) -> None:
        """Its checksum counts only once it has proved to be that of the contents."""
        proven = self._by_content and _has_checksum(path, self._checksum)
        for known in filter(None, (self._by_place, self._by_content if proven else None)):
            with suppress(OSError):
                known.parent.mkdir(exist_ok=True)
                os.link(path, known)


def _has_checksum(path: Path, checksum: str) -> bool:
    """An MD5, or S3's MD5 of the parts' MD5s with their count."""
    wanted, _, count = checksum.partition("-")
    size = path.stat().st_size
    if not count:
        return _md5s(path, size)[0].hex() == wanted
    fitting = (each << 20 for each in _PART_SIZES if str(-(-size // (each << 20))) == count)
    return any(_md5(b"".join(_md5s(path, each))).hexdigest() == wanted for each in fitting)


def _md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def _md5s(path: Path, part_size: int) -> list[bytes]:
    digests = []
    with path.open("rb") as file:
        while file.peek(1):
            digest = _md5()
            for start in range(0, part_size, 1 << 20):
                digest.update(file.read(min(1 << 20, part_size - start)))
            digests.append(digest.digest())
    return digests


def forget_unused(cache: Path) -> None:
    """Delete the files that no version in the cache has any more."""
    links: dict[int, list[Path]] = {}
    counts: dict[int, int] = {}
    for path in cache.glob(f"{_FOLDER}/*"):
        with suppress(FileNotFoundError):
            stat = path.stat()
            links.setdefault(stat.st_ino, []).append(path)
            counts[stat.st_ino] = stat.st_nlink
    for path in (
        path for inode, paths in links.items() if counts[inode] <= len(paths) for path in paths
    ):
        path.unlink(missing_ok=True)
