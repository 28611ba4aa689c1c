"""The `lookup_table` platform: keys to vectors, in one replica or spread over shards."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
from serving.loaders.calling import CALLER, MODELS, Caller
from serving.loaders.table import keys as key_arrays
from serving.loaders.table.files import (
    BASES_FILE,
    BASES_FOLDER,
    DELTA_FILE,
    TABLE_FILE,
    open_layers,
    read_bases,
)
from serving.loaders.table.table import Table

_DESCRIBE = "describe"  # A shard's second signature.


class LookupTableLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if files.get(TABLE_FILE):
            return Inspection(used=frozenset([TABLE_FILE]))
        if DELTA_FILE not in files:
            raise unusable(f"{TABLE_FILE} is missing.")
        if BASES_FILE not in files:
            raise unusable(f"{DELTA_FILE} names no base. Add it with `tenserve publish --delta`.")
        bases = {
            f"{BASES_FOLDER}/{name}": base for name, base in read_bases(read(BASES_FILE)).items()
        }
        for name, base in bases.items():
            if name not in files:
                raise unusable(
                    f"It is a delta on version {base.folder}, which is missing. Put that back, "
                    "or publish the whole table."
                )
        return Inspection(used=frozenset([DELTA_FILE, BASES_FILE, *bases]))

    def load(self, path: Path, options: LoadOptions) -> Servable:
        if options.fans_out:
            return ShardedTable()
        return LookupTable(
            Table(open_layers(path), options.shard or 0, options.shards), options.shards > 1
        )


class _Lookup(Servable):
    fresh_outputs = True

    def __init__(self, width: int, values: Tensor) -> None:
        """`width` is that of the longest key, or 0 for integers. `values` need have no rows."""
        self._width, self._zero = width, np.zeros((1, *values.shape[1:]), values.dtype)
        outputs = {
            "values": TensorSpec(values.dtype, (-1, *values.shape[1:])),
            "found": TensorSpec(np.dtype(bool), (-1,)),
        }
        inputs = {"keys": TensorSpec(STRING if width else np.dtype(np.int64), (-1,))}
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, outputs, rows=PROVEN)}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        keys = inputs["keys"]
        values, found = self._look_up(keys.ravel(), *key_arrays.asked(keys, self._width))
        results = {
            "values": values.reshape(keys.shape + values.shape[1:]),
            "found": found.reshape(keys.shape),
        }
        return {name: results[name] for name in outputs}

    def _look_up(
        self, given: Tensor, keys: Tensor, possible: Tensor | bool
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class LookupTable(_Lookup):
    def __init__(self, table: Table, is_shard: bool) -> None:
        super().__init__(table.keys.itemsize * (table.keys.dtype.kind == "S"), table.values)
        self._table = table
        self._description = {"width": np.asarray(self._width, np.int64), "values": self._zero}
        if is_shard:
            specs = {name: TensorSpec(each.dtype) for name, each in self._description.items()}
            self.signatures = {**self.signatures, _DESCRIBE: Signature({}, specs)}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        return (
            self._description if signature == _DESCRIBE else super().run(signature, inputs, outputs)
        )

    def _look_up(
        self, given: Tensor, keys: Tensor, possible: Tensor | bool
    ) -> tuple[Tensor, Tensor]:
        rows, found = self._table.find(keys)
        found &= possible
        values = (self._table.values if len(self._table.values) else self._zero).take(rows, 0)
        values[~found] = 0
        return values, found


class ShardedTable(_Lookup):
    """Holds no rows. Its parts are the shards of its own version."""

    calls_models = True

    def __init__(self) -> None:
        self._models = models = MODELS.get()
        self._shards = [each.name for each in models.uses]
        self._threads = ThreadPoolExecutor(16 * len(self._shards))
        described = [models.predict(Caller(), name, {}, _DESCRIBE) for name in self._shards]
        super().__init__(max(int(each["width"]) for each in described), described[0]["values"])

    def _look_up(
        self, given: Tensor, keys: Tensor, possible: Tensor | bool
    ) -> tuple[Tensor, Tensor]:
        owners, ask = (
            key_arrays.shard_of(keys, len(self._shards)),
            partial(self._models.predict, CALLER.get()),
        )
        values, found = np.repeat(self._zero, len(keys), 0), np.zeros(len(keys), bool)
        places = {
            self._shards[shard]: np.flatnonzero(owners == shard) for shard in np.unique(owners)
        }
        requests = [{"keys": given[each]} for each in places.values()]
        answers = (self._threads.map if len(places) > 1 else map)(ask, places, requests)
        for each, answer in zip(places.values(), answers, strict=True):
            values[each], found[each] = answer["values"], answer["found"]
        return values, found
