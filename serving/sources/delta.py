"""Makes a table version that holds only what differs from an earlier one."""

import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from serving.core.tensors import Tensor
from serving.errors import unusable
from serving.loaders.base import LoadOptions, inspect_files
from serving.loaders.table.files import (
    BASES_FILE,
    BASES_FOLDER,
    DELTA_FILE,
    MAX_BASES,
    TABLE_FILE,
    Archive,
    Base,
    Bases,
    open_layers,
    read_bases,
)
from serving.loaders.table.table import Table
from serving.sources import bases
from serving.sources.arrival import UPLOADING
from serving.sources.base import open_source
from serving.storage import local_path


class Delta(NamedTuple):
    export: Path
    changed: int
    removed: int


def make(export: Path, base_path: str, folder: str, scratch: Path) -> Delta:
    """`export` has the whole new table, or a delta.npz with just the changes."""
    base, made = _fetch(base_path, folder, scratch / "base"), scratch / "delta"
    layers = open_layers(base)
    if len(layers) > MAX_BASES:
        raise unusable(
            f"A delta may rest on {MAX_BASES} versions at most. Publish the whole table."
        )
    made.mkdir()
    if (export / TABLE_FILE).exists() == (export / DELTA_FILE).exists():
        raise unusable(f"{export} must hold a whole {TABLE_FILE}, or a {DELTA_FILE} of changes.")
    if (export / TABLE_FILE).exists():
        np.savez(
            made / DELTA_FILE,
            allow_pickle=False,
            **_differences(Table(layers), Table(open_layers(export))),
        )
    else:
        shutil.copyfile(export / DELTA_FILE, made / DELTA_FILE)
    delta = Archive(made / DELTA_FILE)
    Table([delta, *layers])  # Raises if a server could not load it.
    earlier = read_bases((base / BASES_FILE).read_bytes()).values() if len(layers) > 1 else ()
    listed = Bases(1, [*earlier, Base(folder, layers[0].checksum())])
    (made / BASES_FILE).write_bytes(msgspec.json.encode(listed) + b"\n")
    counts = (
        delta.describe(name)[0][0] if name in delta.members else 0 for name in ("keys", "removed")
    )
    return Delta(made, *counts)


def _fetch(base_path: str, folder: str, target: Path) -> Path:
    source = open_source(base_path)
    files = bases.all_files(source, folder)
    if UPLOADING in files:
        raise unusable(f"Version {folder} is still being uploaded.")
    sizes = {name: file.size for name, file in files.items()}
    used = inspect_files(
        "lookup_table", sizes, lambda name: source.read(folder, name), LoadOptions()
    ).used
    if root := local_path(base_path):
        return root / folder
    (target / BASES_FOLDER).mkdir(parents=True)
    for name in used or ():
        (target / name).parent.mkdir(exist_ok=True)
        source.download(*bases.locate(folder, name, files[name]), target / name)
    return target


def _differences(old: Table, new: Table) -> dict[str, Tensor]:
    kinds = [
        (each.keys.dtype.kind, each.values.dtype, each.values.shape[1:]) for each in (old, new)
    ]
    if kinds[0] != kinds[1]:
        raise unusable("Its keys or values are of another type or shape. Publish the whole table.")
    rows, found = old.find(new.keys)
    before, after = (
        np.ascontiguousarray(each).reshape(len(rows), -1).view("B")
        for each in (old.values[rows], new.values)
    )
    changed = ~found | (before != after).any(1)
    gone = old.live & ~new.find(old.keys)[1]
    return {"keys": new.keys[changed], "values": new.values[changed], "removed": old.keys[gone]}
