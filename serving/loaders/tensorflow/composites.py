"""Gives each component of a signature's sparse and ragged tensors a key of its own."""

from collections.abc import Iterator
from typing import Any

_INT64 = 9  # DT_INT64.


def flatten(infos: Any) -> None:
    """Changes a SignatureDef's inputs or outputs in place: `x` becomes `x/values` and others."""
    for key in [
        key for key, info in infos.items() if info.WhichOneof("encoding") not in (None, "name")
    ]:
        for part, info in list(_components(infos[key])):
            infos[f"{key}/{part}"].CopyFrom(info)
        del infos[key]


def _components(info: Any) -> Iterator[tuple[str, Any]]:
    if info.HasField("coo_sparse"):
        for part, dtype, rank in (
            ("indices", _INT64, 2),
            ("values", info.dtype, 1),
            ("dense_shape", _INT64, 1),
        ):
            name, shape = (
                getattr(info.coo_sparse, f"{part}_tensor_name"),
                {"dim": [{"size": -1}] * rank},
            )
            yield part, type(info)(name=name, dtype=dtype, tensor_shape=shape)
        return
    parts, spec = info.composite_tensor.components, info.composite_tensor.type_spec
    names = list(map(str, range(len(parts))))
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        splits = (
            ["row_splits"] if len(parts) == 2 else [f"row_splits_{each}" for each in names[:-1]]
        )
        names = ["flat_values", *splits]
    elif spec.type_spec_class == spec.SPARSE_TENSOR_SPEC:
        names = ["indices", "values", "dense_shape"]
    yield from zip(names, parts, strict=True)
