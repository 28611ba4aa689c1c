"""What a model platform implements. See docs/extending.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from serving import plugins
from serving.protocol.predict import Run
from serving.protocol.signature import Signature, Tensors, signature_def_map


@dataclass(frozen=True)
class LoadOptions:
    """Every setting that takes a new load to change."""

    tags: tuple[str, ...] = ("serve",)
    freeze: bool = True
    op_libraries: tuple[str, ...] = ()
    prefer_tflite: bool = False
    session_config: bytes = b""  # A ConfigProto.
    cpus: float = 0.0
    gpu_memory_fraction: float = 0.0
    warmup: bool = True
    warmup_iterations: int = 1
    check_method_names: bool = False
    tensor_content: bool = False
    max_tensor_bytes: int = 1 << 30


@dataclass(frozen=True)
class Inspection:
    stateful: bool = False
    uses_gpu: bool = False


class Servable(ABC):
    """A loaded version. `run` is called from several threads at once."""

    signatures: Mapping[str, Signature]
    fresh_outputs = False  # No later run writes to an array that `run` has returned.

    @abstractmethod
    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        """Compute `outputs`. The inputs are the signature's, in its order, and may be read-only."""

    def run_together(self, runs: Sequence[Run]) -> list[Tensors]:
        return [self.run(*run) for run in runs]

    def signature_defs(self) -> bytes:
        """A serialized SignatureDefMap, for the metadata API."""
        return signature_def_map(self.signatures)

    def optimize(self, samples: Sequence[Run]) -> str:
        """Called once, after warmup, with inputs that ran. Returns a note for the operator."""
        return ""


class Loader(Protocol):
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        """Given a version's file names and sizes, raise a ServingError if it is not whole.

        This runs in the watcher, so it imports nothing heavy.
        """

    def load(self, path: Path, options: LoadOptions) -> Servable:
        """Load from a local folder, which stays in place while the servable lives."""


def find_loader(platform: str) -> Loader:
    loader: Loader = plugins.load("tenserve.loaders", platform)()
    return loader
