"""The `lookup_table` platform: keys to vectors, from a table.npz with `keys` and `values`."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from serving.core.tensors import (
    DEFAULT_SIGNATURE,
    PROVEN,
    STRING,
    Signature,
    Tensor,
    Tensors,
    TensorSpec,
)
from serving.errors import unusable
from serving.loaders.base import Inspection, LoadOptions, Servable
from serving.protocol.signature import PROTO_TYPES

TABLE_FILE = "table.npz"


class LookupTableLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if not files.get(TABLE_FILE):
            raise unusable(f"{TABLE_FILE} is missing.")
        return Inspection(used=frozenset([TABLE_FILE]))

    def load(self, path: Path, options: LoadOptions) -> Servable:
        if not zipfile.is_zipfile(path / TABLE_FILE):
            raise unusable(f"{TABLE_FILE} is cut short, or was not written by np.savez.")
        with np.load(path / TABLE_FILE) as arrays:
            if not {"keys", "values"} <= set(arrays):
                raise unusable(f"{TABLE_FILE} needs the arrays `keys` and `values`.")
            return LookupTable(arrays["keys"], arrays["values"])


class LookupTable(Servable):
    fresh_outputs = True

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        if keys.ndim != 1 or keys.dtype.kind not in "SUiu":
            raise unusable("`keys` must be a list of strings or of integers.")
        if not len(keys) or values.shape[:1] != keys.shape or values.dtype not in PROTO_TYPES:
            raise unusable("`values` must be numbers, with one row for each of at least one key.")
        listed = (np.char.encode(keys) if keys.dtype.kind == "U" else keys).tolist()
        self._rows = {key: row for row, key in enumerate(listed)}
        if len(self._rows) != len(keys):
            raise unusable("`keys` has repeats.")
        self._values = values
        key_type = STRING if keys.dtype.kind in "SU" else np.dtype(np.int64)
        outputs = {
            "values": TensorSpec(values.dtype, (-1, *values.shape[1:])),
            "found": TensorSpec(np.dtype(bool), (-1,)),
        }
        inputs = {"keys": TensorSpec(key_type, (-1,))}
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, outputs, rows=PROVEN)}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        keys = inputs["keys"]
        rows = np.array([self._rows.get(key, -1) for key in keys.ravel().tolist()], np.int64)
        values = self._values[rows]
        values[rows < 0] = 0
        results = {
            "values": values.reshape(keys.shape + values.shape[1:]),
            "found": (rows >= 0).reshape(keys.shape),
        }
        return {name: results[name] for name in outputs}
