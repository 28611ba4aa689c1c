"""Is a folder a Python model, what does it use, and how is it imported."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serving.config import documents
from serving.core.routes import ModelSpec
from serving.errors import ServingError, unusable
from serving.loaders.base import Inspection, LoadOptions, Servable
from serving.loaders.python.servable import PythonServable

MODEL_FILE, SETTINGS_FILE = "model.py", "model.yaml"
_MAX_USES, _MAX_SETTINGS_BYTES = 256, 1 << 20


def read_uses(data: bytes) -> tuple[ModelSpec, ...]:
    if not data:  # As after a failed copy. It would run with other parts than its author chose.
        raise unusable("It is empty. Delete it if the model uses no others.")
    document = documents.from_yaml(documents.decode(data)) or {}
    if type(document) is not dict or [str(key).lower() for key in document] not in ([], ["uses"]):
        raise unusable("Its only key is `uses`.")
    uses = next(iter(document.values()), None) or {}
    if type(uses) is not dict or len(uses) > _MAX_USES:
        raise unusable(
            f"`uses` names up to {_MAX_USES} models, as in {{encoder: 7, ranker: stable}}."
        )
    return tuple(_use(str(name), value) for name, value in uses.items())


def _use(name: str, value: Any) -> ModelSpec:
    if value is None:
        return ModelSpec(name)
    if type(value) is not str or not value:
        raise unusable(f"`uses` must give {name[:200]} a version or a label, or nothing.")
    is_number = value.isascii() and value.isdecimal() and len(value) < 19
    return ModelSpec(name, int(value)) if is_number else ModelSpec(name, None, value)


class PythonLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if not files.get(MODEL_FILE):
            raise unusable(f"{MODEL_FILE} is missing.")
        for name in files:  # Or it would run with other parts than its author chose.
            if name.lower() in (SETTINGS_FILE, "model.yml") and name != SETTINGS_FILE:
                raise unusable(f"Rename {name} to {SETTINGS_FILE}.")
        try:
            if files.get(SETTINGS_FILE, 0) > _MAX_SETTINGS_BYTES:
                raise unusable("It is larger than 1 MiB.")
            uses = read_uses(read(SETTINGS_FILE)) if SETTINGS_FILE in files else ()
        except ServingError as error:
            raise unusable(f"{SETTINGS_FILE}: {error}") from error
        return Inspection(stateful=None, has_assets=True, uses=uses)

    def load(self, path: Path, options: LoadOptions) -> Servable:
        for child in path.iterdir():
            is_module = child.suffix == ".py" or (child / "__init__.py").exists()
            if is_module and child.name != MODEL_FILE and child.stem in sys.modules:
                raise unusable(f"Rename {child.name}: Python has a module of that name already.")
        sys.dont_write_bytecode = True  # The folder is not ours.
        sys.path.insert(0, str(path))
        spec = importlib.util.spec_from_file_location("model", path / MODEL_FILE)
        assert spec and spec.loader
        sys.modules["model"] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile((path / MODEL_FILE).read_bytes(), path / MODEL_FILE, "exec"), vars(module))
            if not isinstance(getattr(module, "Model", None), type):
                raise unusable(f"{MODEL_FILE} must define a class named Model.")
            return PythonServable(module.Model, path)
        except SystemExit as error:
            raise unusable(f"{MODEL_FILE} called sys.exit({error.code!r}).") from error
