"""How tenserve runs on Ray."""

from importlib.util import find_spec
from pathlib import Path

_found = (_spec := find_spec("serving")) and _spec.origin
if _found and Path(_found).parents[1].resolve() != Path(__file__).parents[1].resolve():
    raise ImportError(
        f"{_found} hides tenserve's own package `serving`. Rename it, or keep its folder off "
        "Python's path: Ray adds the working directory."
    )
