"""What a Python model says of its tensors, and the checks against that."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from serving.core.tensors import (
    BFLOAT16,
    STRING,
    Tensor,
    Tensors,
    TensorSpec,
    check_shapes,
    is_float,
)
from serving.errors import Code, ServingError, unusable
from serving.protocol.signature import PROTO_TYPES
from serving.protocol.tfs.grpc_client import as_tensor

_ALIASES: dict[Any, Any] = {"string": STRING, "bytes": STRING, "str": STRING, "bfloat16": BFLOAT16}
_ALIASES |= {str: STRING, bytes: STRING}


def read_specs(model: object, side: str) -> dict[str, TensorSpec]:
    try:
        specs = {}
        for name, (kind, shape) in getattr(model, side).items():
            kind = kind.lower() if isinstance(kind, str) else kind
            dtype = np.dtype(_ALIASES.get(kind, kind))
            sizes = None if shape is None else tuple(-1 if each is None else each for each in shape)
            plain = all(type(each) is int and each >= -1 for each in sizes or ())
            if not (plain and kind and dtype in PROTO_TYPES and type(name) is str):
                raise TypeError(f"{name!r} has no such type or shape")
            specs[name] = TensorSpec(dtype, sizes)
        if side == "outputs" and not specs:
            raise ValueError("it is empty")
    except (AttributeError, TypeError, ValueError) as error:
        raise unusable(
            f'Model.{side} must be like {{"x": ("float32", [-1, 3])}}: {error}.'
        ) from error
    return specs


def own_inputs(specs: Mapping[str, TensorSpec], inputs: Tensors) -> Tensors:
    """Copies, which the model may change or keep."""
    check_shapes(specs, inputs)
    return {name: tensor.copy() for name, tensor in inputs.items()}


def checked_outputs(
    specs: Mapping[str, TensorSpec], result: object, wanted: tuple[str, ...]
) -> Tensors:
    """Copies, since the model may use its arrays again."""
    if not isinstance(result, Mapping) or result.keys() != specs.keys():
        found = sorted(map(str, result)) if isinstance(result, Mapping) else type(result).__name__
        raise ServingError(
            Code.INTERNAL, f"The model must give a dict of {sorted(specs)}, and gave {found}."
        )
    tensors = {}
    for name in wanted:
        try:
            tensors[name] = _as_declared(specs[name], result[name])
        except (ServingError, ValueError) as error:
            raise ServingError(
                Code.INTERNAL, f"The model's output {name!r} is wrong. {error}"
            ) from error
    return tensors


def _as_declared(spec: TensorSpec, value: Any) -> Tensor:
    """A float may be rounded. No other value may change."""
    tensor, dtype = as_tensor(value), spec.dtype
    assert dtype is not None
    if not spec.fits(tensor.shape):
        raise ValueError(f"Its shape is {list(tensor.shape)}, not {list(spec.shape or ())}.")
    given, kind = tensor.dtype, dtype.kind
    rounds = (is_float(dtype) or kind == "c") and (
        is_float(given) or given.kind in ("i", "u", kind)
    )
    if not (given == dtype or rounds or not tensor.size or (kind in "iu" and given.kind in "iu")):
        raise ValueError(
            f"Its type is {'string' if given == STRING else given}, not the declared one."
        )
    converted = tensor.astype(dtype)
    if kind in "iu" and given != dtype and (converted != tensor).any():
        raise ValueError(f"A value is out of range for {dtype}.")
    return converted
