"""Signatures and dtypes as TensorFlow's protobufs. Plug-ins import the plain types from here."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from serving.core.tensors import BFLOAT16, STRING, Signature, Tensors, TensorSpec
from serving.protocol import protos

__all__ = ["Signature", "TensorSpec", "Tensors"]

_DTYPES: dict[str, Any] = {
    **{f"DT_{name.upper()}": name for name in ("bool", "complex64", "complex128")},
    **{f"DT_{u.upper()}INT{n}": f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
    "DT_HALF": "float16",
    "DT_BFLOAT16": BFLOAT16,
    "DT_FLOAT": "float32",
    "DT_DOUBLE": "float64",
    "DT_STRING": STRING,
}
NUMPY_TYPES = {protos.DATA_TYPE.values_by_name[n].number: np.dtype(t) for n, t in _DTYPES.items()}
PROTO_TYPES = {dtype: number for number, dtype in NUMPY_TYPES.items()}


def type_name(number: int) -> str:
    value = protos.DATA_TYPE.values_by_number.get(number)
    return value.name if value else str(number)


def read_spec(info: Any) -> TensorSpec:
    """From a TensorInfo message."""
    shape = info.tensor_shape
    sizes = None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
    return TensorSpec(NUMPY_TYPES.get(info.dtype), sizes)


def signature_def_map(signatures: Mapping[str, Signature]) -> bytes:
    message = protos.SignatureDefMap()
    for name, signature in signatures.items():
        definition = message.signature_def[name]
        definition.method_name = signature.method_name
        sides = (signature.inputs, definition.inputs), (signature.outputs, definition.outputs)
        for specs, infos in sides:
            for key, spec in specs.items():
                infos[key].name = key
                infos[key].dtype = 0 if spec.dtype is None else PROTO_TYPES[spec.dtype]
                infos[key].tensor_shape.unknown_rank = spec.shape is None
                for size in spec.shape or ():
                    infos[key].tensor_shape.dim.add(size=size)
    return bytes(message.SerializeToString())
