"""Ops that TensorFlow does not ship: loading their package, or saying how to install it."""

import importlib
import re
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

from serving.errors import Code, ServingError, describe
from serving.loaders.tensorflow import runtime


class _Package(NamedTuple):
    ops: str  # A pattern for most of their names.
    modules: tuple[str, ...]  # Any one of these registers them.
    requirements: str  # Each release loads beside one minor version of TensorFlow only.


_PACKAGES = (
    _Package(
        "TFText>|Sentencepiece|Wordpiece|CaseFold|NormalizeUTF8|RegexSplit|Tokeniz|SentenceFrag",
        ("tensorflow_text",),
        "tensorflow-text=={tensorflow}.*",
    ),
    _Package("SimpleML", ("ydf_tf", "tensorflow_decision_forests"), "ydf-tf"),
    _Package(
        "Scann>",
        ("scann.scann_ops.py.scann_ops",),
        "scann==1.4.2 tensorflow==2.20.* tensorflow-serving-api==2.20.*",
    ),
    _Package("IO>", ("tensorflow_io",), ""),
    _Package("Addons>", ("tensorflow_addons",), ""),
)


def load(libraries: Iterable[str]) -> None:
    for library in libraries:
        tensorflow = runtime.python_api()
        tensorflow.load_op_library(library) if library.endswith(".so") else importlib.import_module(
            library
        )


def provide(ops: Iterable[str]) -> None:
    """Load the installed packages that have these ops. Raises if one is still missing.

    TensorFlow would let a missing op inside a function fail only the first call.
    """
    for op in sorted(ops):
        if runtime.has_op(op):
            continue
        likely = [each for each in _PACKAGES if re.search(each.ops, op)]
        modules = [module for each in likely or _PACKAGES[:1] for module in each.modules]
        problems = []
        for module in (each for each in modules if find_spec(each.partition(".")[0])):
            try:
                load([module])
            except Exception as error:
                problems.append(f"{module} is installed, but failed to load: {describe(error)}.")
            if runtime.has_op(op):
                break
        else:
            cure = _cure(likely[0] if likely else None)
            raise ServingError(
                Code.NOT_FOUND, " ".join([f"The op {op} is not registered.", *problems, cure])
            )


def _cure(package: _Package | None) -> str:
    if not (package and package.requirements):
        source = package.modules[0] if package else "a Python module or a .so file"
        return f"Install what provides it ({source}), and name that in op_libraries."
    minor = version("tensorflow").rpartition(".")[0]
    words = [f"'{each}'" for each in package.requirements.format(tensorflow=minor).split()]
    return f"On every node, run: pip install {' '.join(words)}"
