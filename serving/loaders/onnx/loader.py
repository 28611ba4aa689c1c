"""Is a folder a whole ONNX model, and what loads it."""

import math
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf.message import DecodeError

from serving.errors import unusable
from serving.loaders.base import Inspection, LoadOptions, Servable
from serving.protocol.schemas import Schema

MODEL_FILE = "model.onnx"
# As much of ONNX's format as leads to every tensor.
_MODEL = Schema(
    "onnx",
    {
        "Model": "7 graph Graph, 8 opset_import bytes[], 25 functions Function[]",
        "Function": "7 node Node[]",
        "Graph": "1 node Node[], 5 initializer Tensor[], 15 sparse_initializer Sparse[]",
        "Node": "5 attribute Attribute[]",
        "Attribute": "5 t Tensor, 6 g Graph, 10 tensors Tensor[], 11 graphs Graph[], "
        "22 sparse Sparse",
        "Sparse": "1 values Tensor, 2 indices Tensor",
        "Tensor": "1 dims int64[], 2 data_type int32, 13 external_data Entry[], "
        "14 data_location int32",
        "Entry": "1 key string, 2 value string",
    },
)["Model"]
# By ONNX's number for a type. Any other has at least four bits.
_BITS = {
    1: 32,
    2: 8,
    3: 8,
    4: 16,
    5: 16,
    6: 32,
    7: 64,
    9: 8,
    10: 16,
    11: 64,
    12: 32,
    13: 64,
    16: 16,
}


def _tensors(message: Any) -> Iterator[Any]:
    if message.DESCRIPTOR.name == "Tensor":
        yield message
        return
    for field, value in message.ListFields():
        for each in (
            () if not field.message_type else [value] if hasattr(value, "ListFields") else value
        ):
            yield from _tensors(each)


def external_files(data: bytes) -> dict[str, int]:
    """The files that hold a model's weights, and the size that each must reach."""
    try:
        model = _MODEL.FromString(data)
    except DecodeError as error:
        raise unusable(f"{MODEL_FILE} is cut short, or is not an ONNX model.") from error
    if not (model.HasField("graph") and model.opset_import):
        raise unusable(f"{MODEL_FILE} is cut short, or is not an ONNX model.")
    needed: dict[str, int] = {}
    for tensor in (each for each in _tensors(model) if each.data_location):
        given = {each.key: each.value for each in tensor.external_data}
        name = given.get("location", "")
        if not name or name.startswith("/") or ".." in name.split("/"):
            raise unusable(
                f"{MODEL_FILE} names the file {name[:200]!r}, which is outside its folder."
            )
        size = math.prod(tensor.dims) * _BITS.get(tensor.data_type, 4) // 8
        try:
            end = int(given.get("offset") or 0) + int(given.get("length") or size)
        except ValueError:
            raise unusable(f"{MODEL_FILE} has an offset or length that is no number.") from None
        needed[name] = max(needed.get(name, 0), end)
    return needed


class OnnxLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if MODEL_FILE not in files:
            others = [name for name in files if name.lower().endswith(".onnx")]
            raise unusable(
                f"{MODEL_FILE} is missing." + "".join(f" Rename {n} to that." for n in others[:1])
            )
        needed = {str(PurePosixPath(k)): v for k, v in external_files(read(MODEL_FILE)).items()}
        for name, size in needed.items():
            if name not in files:
                raise unusable(f"{name} is missing.")
            if files[name] < size:
                raise unusable(f"{name} has {files[name]} of its {size} bytes.")
        has_cuda = any(distributions(name="onnxruntime-gpu"))
        # A file that was made at its full size may still be being filled.
        return Inspection(
            uses_gpu=has_cuda, used=frozenset({MODEL_FILE, *needed}), has_assets=bool(needed)
        )

    def load(self, path: Path, options: LoadOptions) -> Servable:
        if not find_spec("onnxruntime"):
            raise unusable(
                "ONNX needs its runtime. On every node, run: pip install 'tenserve[onnx]'"
            )
        from serving.loaders.onnx.servable import OnnxServable

        # From memory: a mapped file that is overwritten in place would change the answers.
        model = (path / MODEL_FILE).read_bytes()
        weights = {name: (path / name).read_bytes() for name in external_files(model)}
        return OnnxServable(model, weights, options)
