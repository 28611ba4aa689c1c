"""Tells one version's files from another's: by their stamps, and by what they hold."""

import hashlib
from collections.abc import Iterable, Mapping

from serving.loaders.base import BATCHING_FILE, WARMUP_FILE, Inspection, is_litter
from serving.sources.base import File, LocalSource, Source
from serving.sources.bases import locate

Digests = dict[tuple[str, File], str]
# Above this, a store's own stamps stand for the contents.
_MAX_REMOTE_BYTES, _MAX_REMOTE_FILES = 64 << 20, 100


def used_files(files: Mapping[str, File], traits: Inspection) -> dict[str, File]:
    if traits.used is None:
        return {name: file for name, file in files.items() if not is_litter(name)}
    return {n: f for n, f in files.items() if n in traits.used or n in (WARMUP_FILE, BATCHING_FILE)}


def _hash(entries: Iterable[object]) -> str:
    return hashlib.sha256(repr(sorted(entries, key=repr)).encode()).hexdigest()[:20]


def stamp(files: Mapping[str, File]) -> str:
    """Changes whenever one of the files is written, even with the same bytes."""
    return _hash((name, *file[:3]) for name, file in files.items())


def format_1_fingerprint(files: Mapping[str, File]) -> str:
    """What state files of format 1 may know a version by."""
    entries = sorted(
        (name, file.size, file.format_1_stamp or file.stamp) for name, file in files.items()
    )
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:20]


def fingerprint(
    source: Source, folder: str, files: Mapping[str, File], traits: Inspection, known: Digests
) -> str:
    """Changes only with the contents of the files that a load reads. Renews `known`."""
    used = used_files(files, traits)
    to_read = [(name, file) for name, file in used.items() if name not in traits.checksummed]
    if isinstance(source, LocalSource):
        digests = {key: known.get(key) or source.digest(*locate(folder, *key)) for key in to_read}
    elif len(to_read) > _MAX_REMOTE_FILES or sum(f.size for _, f in to_read) > _MAX_REMOTE_BYTES:
        digests = {key: key[1].stamp for key in to_read}
    else:
        digests = {key: known.get(key) or _read_digest(source, folder, *key) for key in to_read}
    known.clear()
    known |= digests
    return _hash((name, file.size, digests.get((name, file))) for name, file in used.items())


def _read_digest(source: Source, folder: str, name: str, file: File) -> str:
    # An empty one may be the marker of a folder, which Azure lists but cannot give.
    return hashlib.sha256(
        source.read(*locate(folder, name, file)) if file.size else b""
    ).hexdigest()
