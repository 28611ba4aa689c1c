"""Keys as arrays of int64 or of fixed-width bytes: their hashes, their shards, and an index."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from serving.core.tensors import Tensor

_GOLDEN = 0x9E3779B97F4A7C15


def stored(keys: Tensor) -> Tensor:
    """From an archive's dtype."""
    if keys.dtype.kind in "iu":
        return keys.astype(np.int64)
    try:
        return keys.astype("S")
    except UnicodeEncodeError:
        return np.char.encode(keys)


def asked(keys: Tensor, width: int) -> tuple[Tensor, Tensor | bool]:
    """A call's keys, flat, and which of them a table of that width could hold."""
    flat = keys.ravel()
    if flat.dtype.kind != "O":
        return flat, True
    fixed = flat.astype(f"S{width or 1}")
    return fixed, np.strings.str_len(fixed) == np.fromiter(map(len, flat), np.int64, len(flat))


def _mix(words: Tensor) -> Tensor:
    """One to one, and 0 stays 0."""
    words = (words ^ words >> 31) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 29) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> 32)


def hashes(keys: Tensor, seed: int = 0) -> Tensor:
    """The same for a key at any width. An integer is its own."""
    if keys.dtype.kind != "S":
        return keys.view(np.uint64)
    size = -(-keys.itemsize // 8)
    words = keys.astype(f"S{8 * size}").view("<u8").reshape(len(keys), size)
    factors = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(_GOLDEN * (2 * seed + 1) % 2**64)
    return np.asarray(_mix(words * (factors | np.uint64(1))).sum(1, np.uint64))


def shard_of(keys: Tensor, shards: int) -> Tensor:
    return _mix(hashes(keys)) % np.uint64(shards)


def _in_pieces(keys: Tensor) -> Iterator[Tensor]:
    step = max((4 << 20) // keys.itemsize, 1)
    return (keys[start : start + step] for start in range(0, len(keys) or 1, step))


def sort(keys: Tensor) -> tuple[Tensor, Tensor, int]:
    """The keys' hashes in order, their places, and a seed with which no two keys share one."""
    for seed in count():
        found = np.concatenate([hashes(piece, seed) for piece in _in_pieces(keys)])
        order = np.argsort(found)
        found = found[order]
        same = np.flatnonzero(found[1:] == found[:-1])
        if (keys[order[same]] == keys[order[same + 1]]).all():
            break
    return found, order, seed
