"""Imports modules of the `tensorflow` package without running its `__init__.py`.

That file loads the whole Python API, which takes seconds and hundreds of megabytes.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, util
from threading import RLock
from typing import Any

_IMPORTING = RLock()


@contextmanager
def bare_tensorflow() -> Iterator[None]:
    with _IMPORTING:
        if "tensorflow" in sys.modules:
            yield
            return
        spec = util.find_spec("tensorflow")
        assert spec, "tensorflow is not installed"
        package: Any = util.module_from_spec(spec)
        package.__getattr__ = _from_the_real_one
        sys.modules["tensorflow"] = package
        flags = sys.getdlopenflags()
        # Binding all 400,000 functions of its libraries at once takes a third of the import.
        sys.setdlopenflags(flags & ~os.RTLD_NOW | os.RTLD_LAZY)
        try:
            yield
        finally:
            sys.setdlopenflags(flags)
            del sys.modules["tensorflow"]


def _from_the_real_one(name: str) -> Any:
    """For another thread that imported `tensorflow` meanwhile, and got the bare package."""
    with _IMPORTING:
        if getattr(sys.modules.get("tensorflow"), "__dict__", {}).get("__getattr__") is (
            _from_the_real_one
        ):
            raise AttributeError(name)  # This is the thread that is importing.
    return getattr(import_module("tensorflow"), name)
