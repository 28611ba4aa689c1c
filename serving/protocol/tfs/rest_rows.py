"""Reads `instances` that are objects, by a schema. Each loop over rows and inputs is C's."""

from abc import ABC, abstractmethod
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from serving.core.tensors import (
    DEFAULT_SIGNATURE,
    STRING,
    Run,
    Signature,
    Tensor,
    Tensors,
    TensorSpec,
)
from serving.protocol.tfs.predict import group_inputs

_LEAVES: dict[str, Any] = {"f": float, "i": int, "u": int, "b": bool, "O": str}
_EMPTY = np.empty(0)


class _Bytes(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    b64: bytes


def reader(name: str, signature: Signature, bare: bool) -> "Reader | None":
    """For rows that name each input, or for `bare` ones: {"b64": ...} for the only input."""
    specs = signature.inputs.values()
    plain = all(each.shape and each.dtype and each.dtype.kind in _LEAVES for each in specs)
    if "b64" in signature.inputs or (len(specs) != 1 if bare else not plain):
        return None
    try:
        return _BytesReader(name, signature) if bare else _NamedReader(name, signature)
    except ValueError:  # msgspec allows no quote or backslash in a name.
        return None


def _row_type(spec: TensorSpec) -> Any:
    assert spec.dtype and spec.shape
    kind = _LEAVES[spec.dtype.kind]
    for _ in spec.shape[1:]:
        kind = list[kind]  # type: ignore[valid-type]
    return kind


class Reader(ABC):
    def __init__(self, name: str, signature: Signature, row: type) -> None:
        self._name, self._signature = name, signature
        members: list[Any] = [("instances", list[row]), ("signature_name", str, "")]  # type: ignore[valid-type]
        document = msgspec.defstruct("Document", members, forbid_unknown_fields=True)
        self._parse = msgspec.json.Decoder(document).decode

    def decode(self, bodies: list[Any]) -> tuple[Run, list[int]] | None:
        """The rows of all these calls as one run, and each call's count. None for anything odd."""
        try:
            documents: list[Any] = list(map(self._parse, bodies))
            names = {each.signature_name or DEFAULT_SIGNATURE for each in documents}
            sizes = [len(each.instances) for each in documents]
            if names != {self._name} or not all(sizes):
                return None
            inputs = self._inputs(list(chain.from_iterable([each.instances for each in documents])))
        except (msgspec.MsgspecError, OverflowError, RecursionError, ValueError):
            return None
        return (self._name, inputs, self._signature.output_names), sizes

    @abstractmethod
    def _inputs(self, rows: list[Any]) -> Tensors: ...


class _BytesReader(Reader):
    def __init__(self, name: str, signature: Signature) -> None:
        super().__init__(name, signature, _Bytes)
        (self._input,) = signature.inputs

    def _inputs(self, rows: list[Any]) -> Tensors:
        return {self._input: np.fromiter(map(attrgetter("b64"), rows), STRING, len(rows))}


class _NamedReader(Reader):
    def __init__(self, name: str, signature: Signature) -> None:
        fields = {key: f"input_{number}" for number, key in enumerate(signature.inputs)}
        row = msgspec.defstruct(
            "Row",
            [(fields[key], _row_type(spec)) for key, spec in signature.inputs.items()],
            rename={field: key for key, field in fields.items()},
            forbid_unknown_fields=True,
            gc=False,
        )
        super().__init__(name, signature, row)
        self._groups = group_inputs(
            signature, lambda *keys: attrgetter(*map(fields.__getitem__, keys))
        )

    def _inputs(self, rows: list[Any]) -> Tensors:
        inputs = dict.fromkeys(self._signature.inputs, _EMPTY)
        for group in self._groups:
            spec = self._signature.inputs[group.names[0]]
            stacked = _stack(list(chain.from_iterable(map(group.pick, rows))), spec)
            inputs |= group.split(stacked, len(rows), list(stacked.shape[1:]))
        return inputs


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
