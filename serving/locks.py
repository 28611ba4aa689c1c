"""File locks, by which a node's processes share things. A lock ends with its process."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, how: int) -> Iterator[None]:
    while True:
        with path.open("a") as file:
            fcntl.flock(file, how)
            # Whoever held it last may have deleted it, and then this lock guards nothing.
            if os.fstat(file.fileno()).st_nlink:
                yield
                return


def held_files(folder: Path, pattern: str) -> Iterator[Path]:
    """The files that are locked. The others are deleted."""
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                yield path
