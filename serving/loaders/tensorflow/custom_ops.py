"""Ops that TensorFlow does not ship: loading them, and naming the package that one lacks."""

import importlib
import re
from collections.abc import Iterable

from serving.errors import Code, ServingError
from serving.loaders.tensorflow import runtime

_PACKAGES = {
    "tensorflow_text": r"TFText>|Sentencepiece|Wordpiece|CaseFold|NormalizeUTF8|RegexSplit|Tokeniz",
    "tensorflow_decision_forests": r"SimpleML",
    "tensorflow_io": r"IO>",
    "tensorflow_addons": r"Addons>",
    "scann": r"Scann>",
}


def load(libraries: Iterable[str]) -> None:
    for library in libraries:
        if library.endswith(".so"):
            runtime.python_api().load_op_library(library)
        else:
            importlib.import_module(library)


def check(ops: Iterable[str]) -> None:
    """TensorFlow would let one inside a function fail only the first call."""
    for op in sorted(ops):
        if not runtime.has_op(op):
            likely = [name for name, pattern in _PACKAGES.items() if re.search(pattern, op)]
            source = f"probably {likely[0]}" if likely else "a Python module or a .so file"
            raise ServingError(
                Code.NOT_FOUND,
                f"The op {op} is not registered. Install what provides it ({source}) "
                "and name that in the model's op_libraries.",
            )
