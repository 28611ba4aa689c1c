"""A table, or one shard of it, in memory. Loading holds no other shard's rows."""

from typing import Any

import numpy as np

from serving.core.tensors import Tensor
from serving.errors import unusable
from serving.loaders.table import keys as key_arrays
from serving.loaders.table.files import Archive
from serving.protocol.signature import PROTO_TYPES


def _check(archive: Archive, whole: Archive) -> None:
    if not {"keys", "values"} <= archive.members.keys():
        raise unusable(f"{archive.name} needs the arrays `keys` and `values`.")
    is_text = whole.describe("keys")[1].kind in "SU"
    for name in _key_lists(archive, whole):
        shape, dtype = archive.describe(name)
        if len(shape) != 1 or (dtype.kind not in "SUiu" and (shape[0] or archive is whole)):
            raise unusable(f"`{name}` must be a list of strings or of integers.")
        if shape[0] and (dtype.kind in "SU") != is_text:
            raise unusable(
                f"`{name}` must be {'strings' if is_text else 'integers'}, as in its base."
            )
    (count,), (shape, dtype) = archive.describe("keys")[0], archive.describe("values")
    if shape[:1] != (count,) or dtype not in PROTO_TYPES or (archive is whole and not count):
        raise unusable("`values` must be numbers, with one row for each of at least one key.")
    base_shape, base_dtype = whole.describe("values")
    if count and (shape[1:], dtype) != (base_shape[1:], base_dtype):
        raise unusable(
            f"Each value must be {base_dtype} of shape {list(base_shape[1:])}, as in its base."
        )


def _key_lists(archive: Archive, whole: Archive) -> list[str]:
    return (
        ["keys", "removed"] if archive is not whole and "removed" in archive.members else ["keys"]
    )


def _own_keys(
    archive: Archive, name: str, shard: int, shards: int, empty: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of one shard, and their rows in the archive."""
    found, rows = [empty], [np.empty(0, np.int64)]
    for start, _, piece in archive.pieces(name):
        keys = key_arrays.stored(piece)
        # No call can name an unsigned key that an int64 cannot hold.
        own = keys >= 0 if piece.dtype.kind == "u" else np.ones(len(keys), bool)
        if shards > 1:
            own &= key_arrays.shard_of(keys, shards) == shard
        found.append(keys[own])
        rows.append(start + np.flatnonzero(own))
    return np.concatenate(found), np.concatenate(rows)


class Table:
    def __init__(self, layers: list[Archive], shard: int = 0, shards: int = 1) -> None:
        """`layers` are deltas from the newest to the oldest, and then a whole table."""
        whole = layers[-1]
        for archive in reversed(layers):
            _check(archive, whole)
        empty = np.empty(0, "S1" if whole.describe("keys")[1].kind in "SU" else np.int64)
        lists = [
            (n, each, name) for n, each in enumerate(layers) for name in _key_lists(each, whole)
        ]
        keys, rows = zip(
            *[_own_keys(each, name, shard, shards, empty) for _, each, name in lists], strict=True
        )
        ends = np.cumsum(list(map(len, keys)))
        self.keys = np.concatenate(keys)
        del keys
        self._hashes, self._places, self._seed = key_arrays.sort(self.keys)
        live = self._newest(ends, np.array([n for n, _, _ in lists]))
        shape, dtype = whole.describe("values")
        self.values: Tensor = np.zeros((len(self.keys), *shape[1:]), dtype)
        for (_, archive, name), own, end in zip(lists, rows, ends, strict=True):
            if name == "removed":
                live[end - len(own) : end] = False
            else:
                _fill(self.values[end - len(own) : end], archive, own)
        self.live = live  # False for a row that a newer layer has changed or removed.
        kept = live[self._places]
        self._hashes, self._places = self._hashes[kept], self._places[kept]

    def _newest(self, ends: Tensor, layer_of_list: Tensor) -> Tensor:
        """Returns which rows are the newest for their key."""
        same = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        shared = np.union1d(same, same + 1)
        places, found = self._places[shared], self._hashes[shared]
        order = np.lexsort((places, found))
        places, repeated = places[order], np.diff(found[order]) == 0
        layers = layer_of_list[np.searchsorted(ends, places, "right")]
        if (repeated & (np.diff(layers) == 0)).any():
            raise unusable("`keys` has repeats, or a key that is also `removed`.")
        live = np.ones(len(self.keys), bool)
        live[places[1:][repeated]] = False
        return live

    def find(self, keys: Tensor) -> tuple[Tensor, Any]:
        """A row for each key, and whether it is that key's."""
        if not len(self._hashes):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        rows = self._places.take(
            self._hashes.searchsorted(key_arrays.hashes(keys, self._seed)), mode="clip"
        )
        return rows, self.keys[rows] == keys


def _fill(values: Tensor, archive: Archive, rows: Tensor) -> None:
    for start, column, piece in archive.pieces("values") if len(rows) else ():
        first, last = np.searchsorted(rows, [start, start + len(piece)])
        place: Any = slice(first, last), *column
        values[place] = piece[rows[first:last] - start]
