"""What a model platform implements. See docs/extending.md."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from serving import plugins
from serving.core.specs import Inspection, LoadOptions
from serving.core.tensors import Run, Signature, Tensors
from serving.protocol.signature import signature_def_map

__all__ = ["Inspection", "LoadOptions", "Loader", "Servable"]
# A version of any platform may have these.
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
BATCHING_FILE = "batching_params.pbtxt"
# What desktops, editors and file servers leave in a folder.
_LITTER = re.compile(
    r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.git(keep|ignore)|\.nfs\w+|\.tenserve-\w+"
    r"|\.[^/]*\.sw[op]|[^/]*~|(__MACOSX|__pycache__|\.ipynb_checkpoints)/.*)$"
)


class Servable(ABC):
    """A loaded version. `run` is called from several threads at once."""

    signatures: Mapping[str, Signature]
    problems: Mapping[str, str] = {}  # The signatures that could never run, and why.
    device = ""  # "GPU" or "CPU", where it could have used either.
    fresh_outputs = False  # No later run writes to an array that `run` has returned.

    @abstractmethod
    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        """Compute `outputs`. The inputs are the signature's, in its order, and may be read-only."""

    def run_together(self, runs: Sequence[Run]) -> list[Tensors]:
        return [self.keep(self.run(*run)) for run in runs]

    def run_within(self, seconds: float, runs: Sequence[Run]) -> list[Tensors]:
        """As `run_together`. A servable that can cancel a run does so after `seconds`."""
        return self.run_together(runs)

    def keep(self, outputs: Tensors) -> Tensors:
        """The outputs of a run, safe from the next one."""
        return outputs if self.fresh_outputs else {k: v.copy() for k, v in outputs.items()}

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


def find_loader(platform: str) -> Loader:
    loader: Loader = plugins.load("tenserve.loaders", platform)()
    return loader
