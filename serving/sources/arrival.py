"""Whether a version has all arrived, where its own files cannot show that."""

import fcntl
import os
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from serving.sources.base import File, LocalSource, Source

# `tenserve publish` keeps the first in a version until its upload is whole, and leaves the second.
UPLOADING, MANIFEST = ".tenserve-uploading", ".tenserve-published"
QUIET_SECONDS = 15.0
_SAME_MOMENT_SECONDS = 0.02


class Manifest(msgspec.Struct):
    """A stored format."""

    format: int
    sizes: dict[str, int]


def manifest(sizes: Mapping[str, int]) -> bytes:
    return msgspec.json.encode(Manifest(1, dict(sizes))) + b"\n"


def came_whole(source: Source, folder: str, files: Mapping[str, File], used: Iterable[str]) -> bool:
    """By `tenserve publish`, or by a rename."""
    if MANIFEST in files:
        with suppress(msgspec.DecodeError):
            listed = msgspec.json.decode(source.read(folder, MANIFEST), type=Manifest)
            sizes = {name: file.size for name, file in files.items()}
            if listed.format == 1 and listed.sizes.items() <= sizes.items():
                return listed.sizes.keys() >= {name for name in used if sizes[name]}
    if not isinstance(source, LocalSource):
        return False
    # A rename stamps the folder and its parent together, after every file. Making a folder and
    # then filling it stamps the parent first.
    parent, own = source.root.stat().st_mtime, (source.root / folder).lstat().st_ctime
    last = max(files[name].changed_at for name in used)
    last_asset = max((files[n].changed_at for n in used if n.startswith("assets/")), default=last)
    return abs(parent - own) < _SAME_MOMENT_SECONDS and own >= last and parent > last_asset


def open_for_writing(source: Source, folder: str, names: Iterable[str]) -> str | None:
    """One of the files that a process on this machine is writing."""
    if not isinstance(source, LocalSource):
        return None
    return next((name for name in names if _has_writer(source.root / folder / name)), None)


def _has_writer(path: Path) -> bool:
    """The kernel refuses a read lease while there is one. Only the file's owner or root may ask."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # A writer that comes during the lease raises this signal, which is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError) and not _is_remote(path)
    finally:
        os.close(descriptor)
    return False


def _is_remote(path: Path) -> bool:
    """NFS and SMB refuse a lease that their server has not granted, with the same error."""
    device = path.stat().st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    kinds = [mount[mount.index("-") + 1] for mount in mounts if mount[2] == wanted]
    return any(kind.startswith(("nfs", "cifs", "smb")) for kind in kinds)
