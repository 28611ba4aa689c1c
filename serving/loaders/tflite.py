"""The `tflite` platform: a model.tflite file."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from serving.core.tensors import DEFAULT_SIGNATURE, STRING, Signature, Tensors, TensorSpec
from serving.errors import invalid, unusable
from serving.loaders.base import Inspection, LoadOptions, Servable

TFLITE_FILE = "model.tflite"
# Op codes, from TFLite's schema.
_CUSTOM, _ASSIGN_VARIABLE, _RECURRENT = 32, 144, {16, 24, 27, 35, 44, 46, 52}
_PURE_CUSTOM_OPS = (b"TFLite_Detection_PostProcess", b"ParseExample", b"ParseExampleV2")


def _op_codes(content: bytes) -> set[int]:
    """Read without TensorFlow. An op's code is in its field 3, or in field 0 in older files."""
    if content[4:8] != b"TFL3":
        raise unusable(f"{TFLITE_FILE} is not a TFLite model.")
    kinds, codes = flatbuffers.number_types, set()
    model = flatbuffers.Table(content, int.from_bytes(content[:4], "little"))
    listed = model.Offset(6)
    for index in range(model.VectorLen(listed) if listed else 0):
        op = flatbuffers.Table(content, model.Indirect(model.Vector(listed) + 4 * index))
        if not op.Offset(6) or op.String(op.Pos + op.Offset(6)) not in _PURE_CUSTOM_OPS:
            codes.add(max(op.GetSlot(4, 0, kinds.Int8Flags), op.GetSlot(10, 0, kinds.Int32Flags)))
    return codes


def _effect(ops: set[int]) -> str:
    return "ASSIGN_VARIABLE" if _ASSIGN_VARIABLE in ops else "a custom op" * (_CUSTOM in ops)


class TFLiteLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if not files.get(TFLITE_FILE):
            raise unusable(f"{TFLITE_FILE} is missing.")
        return Inspection(
            bool(_effect(_op_codes(read(TFLITE_FILE)))), used=frozenset([TFLITE_FILE])
        )

    def load(self, path: Path, options: LoadOptions) -> Servable:
        from serving.loaders.tensorflow.runtime import Interpreter

        # From memory: a mapped file that is overwritten in place would crash the process.
        content = (path / TFLITE_FILE).read_bytes()
        return TFLiteServable(Interpreter(model_content=content), _op_codes(content))


def _specs(details: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec(
            STRING if np.dtype(detail["dtype"]).kind == "S" else np.dtype(detail["dtype"]),
            tuple(detail["shape_signature"].tolist()),
        )
        for name, detail in details.items()
    }


class TFLiteServable(Servable):
    def __init__(self, interpreter: Any, ops: set[int]) -> None:
        self._lock = threading.Lock()  # An interpreter runs one call at a time.
        self._interpreter = interpreter
        effect, self._recurrent = _effect(ops), bool(ops & _RECURRENT)
        self._runners = {
            name: interpreter.get_signature_runner(name)
            for name in interpreter.get_signature_list()
        }
        sides = {
            n: (r.get_input_details(), r.get_output_details()) for n, r in self._runners.items()
        }
        if not sides:
            ins, outs = interpreter.get_input_details(), interpreter.get_output_details()
            self._sides = tuple({d["name"].removesuffix(":0"): d for d in s} for s in (ins, outs))
            self._runners[DEFAULT_SIGNATURE] = self._run_unsigned
            sides[DEFAULT_SIGNATURE] = self._sides[0], self._sides[1]
        self.signatures = {
            name: Signature(
                _specs(inputs), _specs(outputs), writes_state=bool(effect), effect=effect
            )
            for name, (inputs, outputs) in sides.items()
        }

    def _run_unsigned(self, **inputs: Any) -> Tensors:
        for name, value in inputs.items():
            self._interpreter.resize_tensor_input(self._sides[0][name]["index"], value.shape)
        self._interpreter.allocate_tensors()
        for name, value in inputs.items():
            self._interpreter.set_tensor(self._sides[0][name]["index"], value)
        self._interpreter.invoke()
        return {n: self._interpreter.get_tensor(d["index"]) for n, d in self._sides[1].items()}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        try:
            with self._lock:
                results = self._runners[signature](**inputs)
                if self._recurrent:  # Or the next caller would go on from this one's sequence.
                    self._interpreter.reset_all_variables()
        except (RuntimeError, ValueError) as error:
            raise invalid(str(error)) from error
        return {name: np.asarray(results[name]) for name in outputs}
