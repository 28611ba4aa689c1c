"""What a model platform implements. See docs/extending.md."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from serving import plugins
from serving.core.calls import OpTime
from serving.core.specs import Inspection, LoadOptions
from serving.core.tensors import Run, Signature, Tensors
from serving.errors import ServingError, unusable
from serving.protocol.signature import signature_def_map

__all__ = ["Inspection", "LoadOptions", "Loader", "Servable"]
# A version of any platform may have these.
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
BATCHING_FILE = "batching_params.pbtxt"
_MAIN_FILES = {
    "saved_model.pb": "tensorflow",
    "saved_model.pbtxt": "tensorflow",
    "model.py": "python",
    "model.onnx": "onnx",
    "model.tflite": "tflite",
    "table.npz": "lookup_table",
    "delta.npz": "lookup_table",
}
# What desktops, editors and file servers leave in a folder.
_LITTER = re.compile(
    r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.git(keep|ignore)|\.nfs\w+|\.tenserve-\w+"
    r"|\.[^/]*\.sw[op]|[^/]*~|(__MACOSX|__pycache__|\.ipynb_checkpoints)/.*)$"
)
# An entry for each thread of this process that is answering calls. Their runs share the cores.
BUSY_THREADS: list[None] = []


class Servable(ABC):
    """A loaded version. `run` is called from several threads at once."""

    signatures: Mapping[str, Signature]
    problems: Mapping[str, str] = {}  # The signatures that could never run, and why.
    device = ""  # "GPU" or "CPU", where it could have used either.
    placement: Sequence[str] = ()  # What runs on which runtime, where there was a choice.
    calls_models = False  # It needs `calling.CALLER`.
    fresh_outputs = False  # No later run writes to an array that `run` has returned.

    @abstractmethod
    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        """Compute `outputs`. The inputs are the signature's, in its order, and may be read-only."""

    def stream(
        self, signature: str, inputs: Tensors, outputs: tuple[str, ...]
    ) -> Generator[Tensors, None, None]:
        """The results of a signature that `streams`. Any thread may ask for the next."""
        yield self.run(signature, inputs, outputs)

    def run_together(self, runs: Sequence[Run]) -> list[Tensors]:
        return [self.keep(self.run(*run)) for run in runs]

    def run_within(self, seconds: float, runs: Sequence[Run]) -> list[Tensors]:
        """As `run_together`. A servable that can cancel a run does so after `seconds`."""
        return self.run_together(runs)

    def keep(self, outputs: Tensors) -> Tensors:
        """The outputs of a run, safe from the next one."""
        return outputs if self.fresh_outputs else {k: v.copy() for k, v in outputs.items()}

    def profile(self, run: Run, seconds: float) -> list[OpTime]:
        """The times of a run's ops, if the platform can tell."""
        return []

    def could_inputs_cause(self, signature: str, error: Exception) -> bool:
        """For a run on made-up inputs that failed: whether real ones might pass."""
        return not isinstance(error, ImportError | NameError | NotImplementedError)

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


def is_litter(name: str) -> bool:
    return bool(_LITTER.search(name))


def guess_platform(names: Collection[str]) -> str | None:
    """By the files in a version."""
    return next((platform for name, platform in _MAIN_FILES.items() if name in names), None)


def inspect_files(
    platform: str, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
) -> Inspection:
    """As `Loader.inspect`. If the files are another platform's, the error says which."""
    try:
        return find_loader(platform).inspect(files, read, options)
    except ServingError as error:
        own = any(_MAIN_FILES.get(name) == platform for name in files)
        if own or platform not in _MAIN_FILES.values() or not (other := guess_platform(files)):
            raise
        raise unusable(f"{error} These files need `model_platform: {other}`.") from error


def find_loader(platform: str) -> Loader:
    loader: Loader = plugins.load("tenserve.loaders", platform)()
    return loader
