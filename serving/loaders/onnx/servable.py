"""A model in an ONNX Runtime session."""

import math
import os
from typing import Any

import numpy as np

from serving import machine
from serving.core.tensors import DEFAULT_SIGNATURE, STRING, Signature, Tensor, Tensors, TensorSpec
from serving.errors import Code, ServingError, invalid, unusable
from serving.loaders.base import LoadOptions, Servable
from serving.priority import at_normal_priority

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
import onnxruntime

_NAMES = "bool float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES = {f"tensor({name})": np.dtype(name) for name in _NAMES.split()}
_DTYPES |= {
    "tensor(float)": np.dtype("f4"),
    "tensor(double)": np.dtype("f8"),
    "tensor(string)": STRING,
}
_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # Below this level, a failing op logs the data that it failed on.


def _specs(arguments: list[Any]) -> dict[str, TensorSpec]:
    """ONNX Runtime gives no sizes both for a scalar and for an unknown rank."""
    return {
        each.name: TensorSpec(
            _DTYPES.get(each.type),
            tuple(size if type(size) is int else -1 for size in each.shape) or None,
        )
        for each in sorted(arguments, key=lambda each: each.name)
    }


def _converted(tensor: Tensor, convert: Any) -> Tensor:
    if tensor.dtype != STRING:
        return tensor
    return np.fromiter(map(convert, tensor.flat), STRING, tensor.size).reshape(tensor.shape)


class OnnxServable(Servable):
    fresh_outputs = True

    def __init__(self, model: bytes, weights: dict[str, bytes], options: LoadOptions) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = math.ceil(options.cpus) or machine.cpus()
        settings.log_severity_level = _FATAL_ONLY
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if weights:
            buffers, sizes = list(weights.values()), list(map(len, weights.values()))
            settings.add_external_initializers_from_files_in_memory(list(weights), buffers, sizes)
        has_gpu = _CUDA in onnxruntime.get_available_providers() and os.environ.get(
            "CUDA_VISIBLE_DEVICES"
        )
        providers = [_CUDA] * bool(has_gpu) + ["CPUExecutionProvider"]
        try:
            self._session = session = at_normal_priority(
                lambda: onnxruntime.InferenceSession(model, settings, providers)
            )
        except Exception as error:  # Its own have no common base.
            raise unusable(f"ONNX Runtime cannot load it: {error}") from error
        session.disable_fallback()
        session._model_bytes = None  # Only the fallback needs it.
        self.device = "GPU" if _CUDA in session.get_providers() else "CPU"
        inputs, outputs = _specs(session.get_inputs()), _specs(session.get_outputs())
        # scikit-learn's classifiers also give a list of maps, which no protocol here can carry.
        outputs = {name: spec for name, spec in outputs.items() if spec.dtype is not None}
        if not outputs or any(spec.dtype is None for spec in inputs.values()):
            raise unusable("Its inputs, and one output at least, must be tensors of plain types.")
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, outputs)}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        try:
            given = {name: _converted(tensor, bytes.decode) for name, tensor in inputs.items()}
        except UnicodeDecodeError as error:
            raise invalid("An ONNX model's strings must be UTF-8.") from error
        try:
            results = self._session.run(list(outputs), given)
        except Exception as error:
            text = " ".join(str(error).split())
            code = Code.RESOURCE_EXHAUSTED if "allocate memory" in text else Code.INVALID_ARGUMENT
            raise ServingError(code, text) from error
        return {
            name: _converted(each, str.encode) for name, each in zip(outputs, results, strict=True)
        }
