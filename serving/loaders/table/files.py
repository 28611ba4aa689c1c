"""A table's stored formats, `table.npz` and a delta on earlier versions, read in pieces."""

import hashlib
import math
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.lib import format as npy

from serving.core.tensors import Tensor
from serving.errors import unusable

TABLE_FILE, DELTA_FILE, BASES_FILE = "table.npz", "delta.npz", "delta.json"
BASES_FOLDER = ".bases"  # Where a delta's bases appear among its own files, and in a download.
MAX_BASES = 100
_PIECE_BYTES = 4 << 20
# NumPy reads a header with `ast`, which some releases of Python 3.11 cannot run on two threads.
_READING_HEADER = threading.Lock()


class Base(msgspec.Struct, frozen=True):
    folder: Annotated[str, msgspec.Meta(pattern=r"^[+-]?[0-9]+\Z")]
    checksum: str


class Bases(msgspec.Struct):
    """A stored format. The first is a whole table, and each later one a delta."""

    format: int
    bases: Annotated[list[Base], msgspec.Meta(min_length=1, max_length=MAX_BASES)]


def read_bases(data: bytes) -> dict[str, Base]:
    """By the path of each one's file in the base path, oldest first."""
    try:
        if (found := msgspec.json.decode(data).get("format")) != 1:
            raise unusable(f"{BASES_FILE} has the format {found}. Upgrade tenserve.")
        bases = msgspec.json.decode(data, type=Bases).bases
    except (msgspec.DecodeError, AttributeError) as error:
        raise unusable(f"{BASES_FILE} is damaged: {error}") from error
    return {
        f"{each.folder}/{DELTA_FILE if i else TABLE_FILE}": each for i, each in enumerate(bases)
    }


class Archive:
    """An .npz file."""

    def __init__(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):
            raise unusable(f"{path.name} is cut short, or was not written by np.savez.")
        self.name, self._zip = path.name, zipfile.ZipFile(path)
        self.members = {each.removesuffix(".npy"): each for each in self._zip.namelist()}

    def checksum(self) -> str:
        """Of the CRCs, which are checked as the arrays are read."""
        listed = [(each.filename, each.CRC, each.file_size) for each in self._zip.infolist()]
        return hashlib.sha256(repr(sorted(listed)).encode()).hexdigest()

    def _open(self, name: str) -> tuple[Any, tuple[int, ...], bool, np.dtype[Any]]:
        file = self._zip.open(self.members[name])
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        with _READING_HEADER:
            shape, by_column, dtype = read(file)
        if dtype.hasobject:
            raise unusable(f"`{name}` holds Python objects. Save strings as np.array(words, 'U').")
        return file, shape, by_column and len(shape) > 1, dtype

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        _, shape, _, dtype = self._open(name)
        return shape, dtype

    def pieces(self, name: str) -> Iterator[tuple[int, tuple[int, ...], Tensor]]:
        """Each with its first row, and its column if the array is stored column by column."""
        file, shape, by_column, dtype = self._open(name)
        row_shape = () if by_column else shape[1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        step = max(_PIECE_BYTES // (row_bytes or 1), 1)
        for column in np.ndindex(shape[:0:-1] if by_column else ()):
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                piece: Tensor = np.ndarray((rows, *row_shape), dtype, file.read(rows * row_bytes))
                yield start, column[::-1], piece


def open_layers(path: Path) -> list[Archive]:
    """A version's own archive, and then its bases from the newest to the oldest."""
    if (path / TABLE_FILE).exists():
        return [Archive(path / TABLE_FILE)]
    root = path / BASES_FOLDER if (path / BASES_FOLDER).exists() else path.parent
    layers = []
    for name, base in read_bases((path / BASES_FILE).read_bytes()).items():
        layers.append(Archive(root / name))
        if layers[-1].checksum() != base.checksum:
            raise unusable(
                f"Its base, version {base.folder}, has changed since this delta was made."
            )
    return [Archive(path / DELTA_FILE), *reversed(layers)]
