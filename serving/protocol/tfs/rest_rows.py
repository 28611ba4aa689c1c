"""Reads `instances` that are objects, by a schema. Each loop over rows and inputs is C's."""

from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from serving.core.tensors import DEFAULT_SIGNATURE, STRING, Run, Signature, Tensor, TensorSpec
from serving.protocol.tfs.predict import group_inputs

_LEAVES: dict[str, Any] = {"f": float, "i": int, "u": int, "b": bool, "O": str}
_EMPTY = np.empty(0)


def reader(name: str, signature: Signature) -> "Reader | None":
    specs = signature.inputs.values()
    plain = all(each.shape and each.dtype and each.dtype.kind in _LEAVES for each in specs)
    try:
        return Reader(name, signature) if plain and "b64" not in signature.inputs else None
    except ValueError:  # msgspec allows no quote or backslash in a name.
        return None


def _row_type(spec: TensorSpec) -> Any:
    assert spec.dtype and spec.shape
    kind = _LEAVES[spec.dtype.kind]
    for _ in spec.shape[1:]:
        kind = list[kind]  # type: ignore[valid-type]
    return kind


class Reader:
    def __init__(self, name: str, signature: Signature) -> None:
        self._name, self._signature = name, signature
        fields = {key: f"input_{number}" for number, key in enumerate(signature.inputs)}
        row = msgspec.defstruct(
            "Row",
            [(fields[key], _row_type(spec)) for key, spec in signature.inputs.items()],
            rename={field: key for key, field in fields.items()},
            forbid_unknown_fields=True,
            gc=False,
        )
        members: list[Any] = [("instances", list[row]), ("signature_name", str, "")]  # type: ignore[valid-type]
        document = msgspec.defstruct("Document", members, forbid_unknown_fields=True)
        self._parse = msgspec.json.Decoder(document).decode
        self._groups = group_inputs(
            signature, lambda *keys: attrgetter(*map(fields.__getitem__, keys))
        )

    def decode(self, bodies: list[Any]) -> tuple[Run, list[int]] | None:
        """The rows of all these calls as one run, and each call's count. None for anything odd."""
        inputs = dict.fromkeys(self._signature.inputs, _EMPTY)
        try:
            documents: list[Any] = list(map(self._parse, bodies))
            names = {each.signature_name or DEFAULT_SIGNATURE for each in documents}
            sizes = [len(each.instances) for each in documents]
            if names != {self._name} or not all(sizes):
                return None
            rows = list(chain.from_iterable([each.instances for each in documents]))
            for group in self._groups:
                spec = self._signature.inputs[group.names[0]]
                stacked = _stack(list(chain.from_iterable(map(group.pick, rows))), spec)
                inputs |= group.split(stacked, len(rows), list(stacked.shape[1:]))
        except (msgspec.MsgspecError, OverflowError, RecursionError, ValueError):
            return None
        return (self._name, inputs, self._signature.output_names), sizes


def _stack(values: list[Any], spec: TensorSpec) -> Tensor:
    assert spec.dtype and spec.shape
    shape = [len(values)]
    for _ in spec.shape[1:]:
        (size,) = set(map(len, values))
        shape.append(size)
        values = list(chain.from_iterable(values))
    if spec.dtype == STRING:
        return np.fromiter(map(str.encode, values), STRING, len(values)).reshape(shape)
    wide = np.dtype(np.float64) if spec.dtype.kind == "f" else spec.dtype
    return np.fromiter(values, wide, len(values)).astype(spec.dtype, copy=False).reshape(shape)
