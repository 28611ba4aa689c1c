"""What Predict is, over either protocol."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from serving.core.tensors import Signature, Tensor, Tensors, TensorSpec
from serving.errors import Code, ServingError, invalid

Signatures = Mapping[str, Signature]


def find_signature(signatures: Signatures, name: str, code: Code) -> Signature:
    if name not in signatures:
        message = f'Serving signature name: "{name[:200]}" not found in signature def.'
        raise ServingError(code, f"{message} This version has {sorted(signatures)}.")
    return signatures[name]


def check_names(sent: Collection[str], signature: Signature) -> None:
    missing = signature.inputs.keys() - signature.defaults.keys() - set(sent)
    unknown = sorted(set(sent) - signature.inputs.keys())[:10]
    if missing or unknown:
        problem = f"Missing: {sorted(missing)}" if missing else f"Unknown: {unknown}"
        raise invalid(f"The signature's inputs are {sorted(signature.inputs)}. {problem}.")


def in_order(inputs: Tensors, signature: Signature) -> Tensors:
    """With the defaults, and always in one order, so that equal calls share a session callable."""
    given = {**signature.defaults, **inputs}
    return {name: given[name] for name in signature.inputs}


class Group(NamedTuple):
    """Inputs of one dtype and declared shape, which are decoded as one array."""

    names: list[str]
    dtype: np.dtype[Any]
    pick: Callable[[Any], tuple[Any, ...]]  # Their values, from one call or row.

    def split(self, stacked: Tensor, rows: int, shape: list[int]) -> Iterable[tuple[str, Tensor]]:
        """`stacked` has the first call's or row's values for each name, then the second's."""
        count = len(self.names)
        by_name = stacked.reshape(len(stacked) // count, count, -1).swapaxes(0, 1)
        columns = np.ascontiguousarray(by_name).reshape(count, rows, *shape)
        return zip(self.names, columns, strict=True)


def group_inputs(signature: Signature, getter: Callable[..., Any]) -> list[Group]:
    """`getter` is like `itemgetter`. Raises ValueError for an input that cannot be sent."""
    by_spec: dict[TensorSpec, list[str]] = {}
    for name, spec in signature.inputs.items():
        by_spec.setdefault(spec, []).append(name)
    groups = []
    for spec, names in by_spec.items():
        if spec.dtype is None:
            raise ValueError(f"{names[0]} has no dtype.")
        get = getter(*names)
        groups.append(Group(names, spec.dtype, get if len(names) > 1 else _as_tuple(get)))
    return groups


def _as_tuple(get: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda holder: (get(holder),)
