"""A model platform and a kind of storage, from outside tenserve."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from serving.errors import unusable
from serving.loaders.base import Inspection, LoadOptions, Servable
from serving.protocol.signature import Signature, Tensors, TensorSpec
from serving.sources.base import File


class Line(Servable):
    def __init__(self, slope: float, offset: float) -> None:
        self._slope, self._offset = slope, offset
        vector = TensorSpec(np.dtype(np.float32), (-1,))
        self.signatures = {"serving_default": Signature({"x": vector}, {"y": vector})}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        return {"y": np.asarray(inputs["x"] * self._slope + self._offset)}


class LineLoader:
    """`model_platform: line`. A version is a line.json with a slope and an offset."""

    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if "line.json" not in files:
            raise unusable("line.json is missing.")
        return Inspection()

    def load(self, path: Path, options: LoadOptions) -> Servable:
        return Line(**json.loads((path / "line.json").read_text()))


class BundleSource:
    """`base_path: bundle:///path/models.zip`. The versions are folders in a zip file."""

    def __init__(self, base_path: str) -> None:
        self._path = base_path.removeprefix("bundle://")

    def children(self) -> list[str]:
        with ZipFile(self._path) as archive:
            return list({name.partition("/")[0] for name in archive.namelist()})

    def files(self, child: str) -> dict[str, File]:
        with ZipFile(self._path) as archive:
            return {
                entry.filename.removeprefix(f"{child}/"): File(entry.file_size, str(entry.CRC))
                for entry in archive.infolist()
                if entry.filename.startswith(f"{child}/") and not entry.is_dir()
            }

    def read(self, child: str, name: str) -> bytes:
        with ZipFile(self._path) as archive:
            return archive.read(f"{child}/{name}")

    def download(self, child: str, name: str, target: Path) -> None:
        target.write_bytes(self.read(child, name))
