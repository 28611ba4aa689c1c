"""The `tflite` platform: a model.tflite file."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from serving.core.tensors import DEFAULT_SIGNATURE, STRING, Signature, Tensors, TensorSpec
from serving.errors import invalid, unusable
from serving.loaders.base import Inspection, LoadOptions, Servable
from serving.loaders.tflite_file import TFLITE_FILE, op_codes, signature_defs

# Op codes, from TFLite's schema.
_CUSTOM, _ASSIGN_VARIABLE, _RECURRENT = 32, 144, {16, 24, 27, 35, 44, 46, 52}


def _effect(ops: set[int]) -> str:
    return "ASSIGN_VARIABLE" if _ASSIGN_VARIABLE in ops else "a custom op" * (_CUSTOM in ops)


class TFLiteLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if not files.get(TFLITE_FILE):
            raise unusable(f"{TFLITE_FILE} is missing.")
        return Inspection(bool(_effect(op_codes(read(TFLITE_FILE)))), used=frozenset([TFLITE_FILE]))

    def load(self, path: Path, options: LoadOptions) -> Servable:
        from serving.loaders.tensorflow.runtime import Interpreter

        # From memory: a mapped file that is overwritten in place would crash the process.
        content = (path / TFLITE_FILE).read_bytes()
        return TFLiteServable(Interpreter(model_content=content), content)


def _specs(details: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec(
            STRING if np.dtype(detail["dtype"]).kind == "S" else np.dtype(detail["dtype"]),
            tuple(detail["shape_signature"].tolist()),
        )
        for name, detail in details.items()
    }


def _named(details: list[Any], infos: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that a SignatureDef names. The converter may have dropped or added a `:0`."""
    tensors = {each["name"].removesuffix(":0"): each for each in details}
    try:
        return {key: tensors[infos[key].name.removesuffix(":0")] for key in sorted(infos)}
    except KeyError as error:
        raise unusable(f"A signature names the tensor {error}, which the model lacks.") from error


class TFLiteServable(Servable):
    def __init__(self, interpreter: Any, content: bytes) -> None:
        self._lock = threading.Lock()  # An interpreter runs one call at a time.
        self._interpreter, ops = interpreter, op_codes(content)
        self._effect, self._recurrent = _effect(ops), bool(ops & _RECURRENT)
        self._runners: dict[str, Callable[..., Tensors]] = {}
        self.signatures = signatures = {}
        ins, outs = interpreter.get_input_details(), interpreter.get_output_details()
        in_metadata = signature_defs(content)  # TensorFlow Serving knows only these.
        for name in () if in_metadata else interpreter.get_signature_list():
            self._runners[name] = runner = interpreter.get_signature_runner(name)
            signatures[name] = self._signature(
                runner.get_input_details(), runner.get_output_details()
            )
        for name, given in in_metadata.items():
            sides = _named(ins, given.inputs), _named(outs, given.outputs)
            self._runners[name] = partial(self._run_main_graph, *sides)
            signatures[name] = replace(self._signature(*sides), method_name=given.method_name)
        if not signatures:
            inputs, outputs = ({d["name"].removesuffix(":0"): d for d in s} for s in (ins, outs))
            self._runners[DEFAULT_SIGNATURE] = partial(self._run_main_graph, inputs, outputs)
            signatures[DEFAULT_SIGNATURE] = self._signature(inputs, outputs)

    def _signature(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Signature:
        effect = self._effect
        return Signature(_specs(inputs), _specs(outputs), writes_state=bool(effect), effect=effect)

    def _run_main_graph(self, ins: Any, outs: Any, /, **inputs: Any) -> Tensors:
        for name, value in inputs.items():
            self._interpreter.resize_tensor_input(ins[name]["index"], value.shape)
        self._interpreter.allocate_tensors()
        for name, value in inputs.items():
            self._interpreter.set_tensor(ins[name]["index"], value)
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(each["index"]) for name, each in outs.items()}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        try:
            with self._lock:
                results = self._runners[signature](**inputs)
                if self._recurrent:  # Or the next caller would go on from this one's sequence.
                    self._interpreter.reset_all_variables()
        except (RuntimeError, ValueError) as error:
            raise invalid(str(error)) from error
        return {name: np.asarray(results[name]) for name in outputs}
