"""The `tensorflow` platform: is a folder a whole SavedModel, and what loads it."""

from collections.abc import Callable, Mapping
from pathlib import Path

from google.protobuf import text_format

from serving.errors import unusable
from serving.loaders.base import Inspection, LoadOptions, Servable, is_litter
from serving.loaders.tensorflow import checkpoint, facts
from serving.loaders.tensorflow.graph import Graph
from serving.loaders.tflite import TFLiteLoader
from serving.loaders.tflite_file import TFLITE_FILE
from serving.protocol import protos

INDEX = "variables/variables.index"
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
KERAS_CURE = "Export it as a SavedModel, with: tenserve publish FILE BASE_PATH"


def _read_graph(
    files: Mapping[str, int], read: Callable[[str], bytes], tags: tuple[str, ...]
) -> Graph:
    if "saved_model.pb" in files:
        return Graph.parse(read("saved_model.pb"), tags)
    if "saved_model.pbtxt" in files:
        return Graph(text_format.Parse(read("saved_model.pbtxt"), protos.SavedModel()), tags)
    for name in files:
        if name.endswith(KERAS_SUFFIXES):
            raise unusable(f"{name} is a Keras file, not a SavedModel. {KERAS_CURE}")
        if name.endswith("/saved_model.pb"):
            folder = name.removesuffix("saved_model.pb")
            raise unusable(f"saved_model.pb is in {folder}. Move that folder's contents up.")
    hint = f" To serve {TFLITE_FILE}, add --prefer_tflite_model." if TFLITE_FILE in files else ""
    raise unusable(f"saved_model.pb is missing.{hint}")


class SavedModelLoader:
    def inspect(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> Inspection:
        if options.prefer_tflite and TFLITE_FILE in files:
            return TFLiteLoader().inspect(files, read, options)
        graph = _read_graph(files, read, options.tags)
        needed = {f"assets/{name}": 0 for name in sorted(graph.needed_assets())}
        if INDEX in files:
            needed |= checkpoint.shard_sizes(read(INDEX))
        elif graph.needs_checkpoint() or any(n.startswith("variables/variables") for n in files):
            needed[INDEX] = 0
        for name, size in needed.items():
            if name not in files and not any(each.startswith(f"{name}/") for each in files):
                raise unusable(f"{name} is missing.")
            if files.get(name, 0) < size:
                raise unusable(f"{name} has {files[name]} of its {size} bytes.")
        if not graph.signatures:
            raise unusable("The SavedModel has no signatures. Save it with signatures=....")
        shards = frozenset(name for name in needed if name.startswith("variables/variables.data"))
        others = {INDEX, "saved_model.pb", "saved_model.pbtxt"}
        # An op may read the files beside the asset that it is given.
        assets = [n for n in files if n.startswith("assets/") and not is_litter(n)]
        return Inspection(
            stateful=False if facts.is_surely_stateless(graph) else None,
            uses_gpu=True,
            used=frozenset({*needed, *others, *(assets if graph.assets() else ())}),
            checksummed=shards,
            has_assets=bool(graph.needed_assets()),
        )

    def signature_defs(
        self, files: Mapping[str, int], read: Callable[[str], bytes], options: LoadOptions
    ) -> bytes:
        """For the metadata of a version that is not loaded."""
        if options.prefer_tflite and TFLITE_FILE in files:
            return b""
        definitions = _read_graph(files, read, options.tags).meta.signature_def
        return bytes(protos.SignatureDefMap(signature_def=definitions).SerializeToString())

    def load(self, path: Path, options: LoadOptions) -> Servable:
        if options.prefer_tflite and (path / TFLITE_FILE).exists():
            return TFLiteLoader().load(path, options)
        from serving.loaders.tensorflow.session_servable import SessionServable

        files = {child.name: 0 for child in path.iterdir()}
        graph = _read_graph(files, lambda name: (path / name).read_bytes(), options.tags)
        return SessionServable(path, graph, options)
