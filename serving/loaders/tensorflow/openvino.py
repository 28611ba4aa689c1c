"""Runs a GraphDef of dense layers on OpenVINO's CPU plug-in."""

import io
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from serving.core.tensors import Tensor
from serving.loaders.tensorflow.paged import Paged

# A large network runs on this many threads at most, so that a large machine runs several at once.
_STREAM_THREADS = 8
# Up to this size, a second copy of the weights is worth a faster way to run.
SMALL_BYTES = 32 << 20
# Each length of a sequence gets its own kernels, of over 1 MB in all. They are quick to make again.
_CACHED_KERNELS = 64


def is_installed() -> bool:
    return find_spec("openvino") is not None


@cache
def _library() -> tuple[Any, Any]:
    # The converter, which is not needed, is what starts OpenVINO's telemetry.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    # Beside OpenVINO's own cache of kernels, this one would keep 260 MB more.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_CACHED_KERNELS))
    import openvino

    return openvino, openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in _library()[1].get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Network:
    """Its inputs are the graph's placeholders `input_0`, `input_1`..., and likewise its outputs."""

    def __init__(self, graph_def: bytes, cpus: int, precision: str, sequences: bool) -> None:
        library, core = _library()
        settings = {
            "INFERENCE_PRECISION_HINT": precision,  # Unasked, it takes bfloat16 where it can.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": cpus,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
            # With several streams, these fused kernels give wrong results after a change of shape.
            "SNIPPETS_MODE": "DISABLE",
        }
        if sequences:
            settings["CPU_RUNTIME_CACHE_CAPACITY"] = str(_CACHED_KERNELS)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "graph.pb").write_bytes(graph_def)
            frontend = library.frontend.FrontEndManager().load_by_framework("tf")
            model = frontend.convert(frontend.load(f"{folder}/graph.pb"))
        # It keeps the weights that it is given, beside its own reordered ones. Read back from a
        # file, the first stay there.
        exported = io.BytesIO()
        core.compile_model(model, "CPU", settings).export_model(exported)
        self.paged = Paged([np.frombuffer(exported.getbuffer(), np.uint8)])
        blob = library.Tensor(self.paged.arrays[0], shared_memory=True)
        self.is_small = self.paged.arrays[0].size <= SMALL_BYTES

        def streams(count: int) -> _Requests:
            return _Requests(core.import_model(blob, "CPU", settings | {"NUM_STREAMS": str(count)}))

        self._alone = self._busy = streams(1 if self.is_small else -(-cpus // _STREAM_THREADS))
        if self.is_small and cpus > 1:
            self._busy = streams(cpus)

    def __call__(self, values: Sequence[Tensor], one_thread: bool = False) -> list[Tensor]:
        return (self._busy if one_thread else self._alone).run(values)


class _Requests:
    """The infer requests of a compiled model: one for each run that is in flight."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self._idle, self._tensor = compiled, list[Any](), _library()[0].Tensor
        self._inputs = [compiled.input(f"input_{i}:0") for i in range(len(compiled.inputs))]
        self._outputs = [compiled.output(f"output_{i}:0") for i in range(len(compiled.outputs))]
        # Its Python wrapper takes as long as a small network.
        self._infer = _library()[0]._pyopenvino.InferRequest.infer

    def run(self, values: Sequence[Tensor]) -> list[Tensor]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        arrays = [np.require(each, requirements=["C", "A", "W"]) for each in values]
        given = {
            port: self._tensor(each, shared_memory=True)
            for port, each in zip(self._inputs, arrays, strict=True)
        }
        results = self._infer(request, given, False, False)
        self._idle.append(request)
        return [results[port] for port in self._outputs]
