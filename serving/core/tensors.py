"""Tensors and signatures, as every platform and protocol describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from serving.errors import invalid

Tensor = np.ndarray[Any, Any]
Tensors = dict[str, Tensor]
# A signature, its inputs in the signature's order, and the outputs to compute.
Run = tuple[str, Tensors, tuple[str, ...]]
DEFAULT_SIGNATURE = "serving_default"
MAX_RANK = 64  # NumPy's limit.
STRING = np.dtype(object)  # Holds `bytes`.
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


@dataclass(frozen=True)
class TensorSpec:
    dtype: np.dtype[Any] | None  # None for a type that cannot cross the API, such as a resource.
    shape: tuple[int, ...] | None = None  # None for an unknown rank, -1 for an unknown size.

    def fits(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(shape, self.shape or (), strict=False)
        return self.shape is None or (
            len(shape) == len(self.shape) and all(b in (a, -1) for a, b in pairs)
        )


def check_shapes(specs: Mapping[str, TensorSpec], inputs: Tensors) -> None:
    for name, tensor in inputs.items():
        if not specs[name].fits(tensor.shape):
            wanted = list(specs[name].shape or ())
            raise invalid(f"The input {name!r} has the shape {list(tensor.shape)}, not {wanted}.")


class Independence(Enum):
    PROVEN = "proven"
    MIXED = "mixes rows"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Rows:
    """Whether each output row depends on its own input row alone, so that calls can be joined."""

    verdict: Independence = Independence.UNKNOWN
    why: str = "its platform does not say"
    # Where inputs have no declared rank, the ranks for which it is proven. They must share one.
    ranks: frozenset[int] | None = None


PROVEN = Rows(Independence.PROVEN, "")


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    defaults: Mapping[str, Tensor] = field(default_factory=dict)
    method_name: str = "tensorflow/serving/predict"
    writes_state: bool = False
    effect: str = ""  # The op that writes it, if that is known.
    rows: Rows = Rows()
    open_ended: bool = False  # Its run time has no bound, so it runs with a time limit.
    streams: bool = False  # A call has any number of results, from `Servable.stream`.
    takes_bytes: bool = False  # Its strings are files or records, and not text.

    @cached_property
    def sole_input(self) -> str:
        return next(iter(self.inputs)) if len(self.inputs) == 1 else ""

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.outputs)


def example_tensor(spec: TensorSpec, rows: int = 1) -> Tensor:
    """A small input that fits `spec`; floats vary, so that a wrong graph gives a wrong answer."""
    sizes = (-1,) if spec.shape is None else spec.shape
    shape = [size if size >= 0 else 1 if axis else rows for axis, size in enumerate(sizes)]
    if spec.dtype is not None and is_float(spec.dtype):
        return np.asarray(np.random.default_rng(0).random(shape)).astype(spec.dtype)
    return np.full(shape, b"" if spec.dtype == STRING else 0, spec.dtype)


def slice_rows(tensors: Tensors, start: int, end: int) -> Tensors:
    rows = {}
    for name, tensor in tensors.items():  # Quicker than a comprehension, before Python 3.12.
        rows[name] = tensor[start:end]
    return rows


def within_rounding(expected: Tensors, got: Tensors) -> bool:
    return all(_is_close(tensor, got[name]) for name, tensor in expected.items())


def _is_close(expected: Tensor, got: Tensor) -> bool:
    if expected.shape != got.shape or not is_float(expected.dtype):
        return bool(np.array_equal(expected, got))
    tolerance = {2: 1e-2, 4: 1e-4, 8: 1e-10}[expected.dtype.itemsize]
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
