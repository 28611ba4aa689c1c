"""Questions about a MetaGraphDef that need no TensorFlow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from serving.core.tensors import Signature, TensorSpec
from serving.errors import ServingError, unusable
from serving.loaders.tensorflow import composites
from serving.protocol import protos, tensor_proto
from serving.protocol.signature import NUMPY_TYPES, read_spec

INIT_SIGNATURE = "__saved_model_init_op"
_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")


def node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def ancestors(nodes: Mapping[str, Any], roots: Iterable[str]) -> list[Any]:
    """The nodes that must run to compute `roots`."""
    todo, seen = list(roots), {}
    while todo:
        name = node_name(todo.pop())
        if name not in seen and name in nodes:
            seen[name] = nodes[name]
            todo += nodes[name].input
    return list(seen.values())


def pruned(graph_def: Any, roots: Iterable[str]) -> Any:
    nodes = ancestors({node.name: node for node in graph_def.node}, roots)
    return protos.GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)


class Graph:
    """One meta graph of a saved_model.pb."""

    def __init__(self, saved_model: Any, tags: Iterable[str]) -> None:
        found = {frozenset(m.meta_info_def.tags): m for m in saved_model.meta_graphs}
        if not found:
            raise unusable("saved_model.pb holds no graph: it is empty or cut short.")
        if frozenset(tags) not in found:
            raise unusable(
                f"Could not find meta graph def matching supplied tags {sorted(tags)}. The export "
                f"has {[sorted(each) for each in found]}: set --saved_model_tags to one of those."
            )
        self.meta = found[frozenset(tags)]
        self.nodes = {node.name: node for node in self.meta.graph_def.node}
        self._functions = {f.signature.name: f for f in self.meta.graph_def.library.function}
        self.signatures = {
            name: definition
            for name, definition in self.meta.signature_def.items()
            if not name.startswith("__saved_model_")
        }
        for each in self.signatures.values():
            composites.flatten(each.inputs)
            composites.flatten(each.outputs)
        # By signature and key, a tensor's name.
        self.feeds = {name: _names(each.inputs) for name, each in self.signatures.items()}
        self.fetches = {name: _names(each.outputs) for name, each in self.signatures.items()}

    @classmethod
    def parse(cls, data: bytes, tags: Iterable[str]) -> "Graph":
        try:
            saved_model = protos.parse(protos.SavedModel, data)
        except ServingError as error:
            raise unusable("saved_model.pb is cut short or damaged.") from error
        return cls(saved_model, tags)

    def needs_checkpoint(self) -> bool:
        held = (n.op in _VARIABLES or n.op.startswith("Mutable") for n in self.nodes.values())
        return self.meta.HasField("saver_def") and any(held)

    def assets(self) -> dict[str, str]:
        """The file under assets/ that each tensor must be told about."""
        listed = list(self.meta.asset_file_def)
        if not listed and "saved_model_assets" in self.meta.collection_def:
            packed = self.meta.collection_def["saved_model_assets"].any_list.value
            listed = [protos.parse(protos.AssetFileDef, each.value) for each in packed]
        return {asset.tensor_info.name: asset.filename for asset in listed}

    def needed_assets(self) -> set[str]:
        """Some exports list an asset that nothing reads, and do not ship it."""
        roots = [info.name for each in self.signatures.values() for info in each.outputs.values()]
        roots += self.init_op() or "", self.meta.saver_def.restore_op_name
        running = {node.name for node in ancestors(self.nodes, roots)}
        return {name for tensor, name in self.assets().items() if node_name(tensor) in running}

    def init_op(self) -> str | None:
        if INIT_SIGNATURE in self.meta.signature_def:
            return str(self.meta.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name)
        for key in ("saved_model_main_op", "legacy_init_op"):
            if key in self.meta.collection_def:
                return str(self.meta.collection_def[key].node_list.value[0])
        return None

    def all_ops(self) -> set[str]:
        """Every kind of op in the graph, and in the functions that it calls."""
        ops, todo = set[str](), list(self.nodes.values())
        while todo:
            node = todo.pop()
            for name in {node.op, *_called(node)} - ops:
                ops.add(name)
                if name in self._functions:
                    todo += self._functions[name].node_def
        return ops - self._functions.keys()

    def signature(self, name: str, op_defs: Callable[[str], Any] = lambda _: None) -> Signature:
        """Where its dtypes differ from those of the graph's tensors, the graph decides."""
        definition = self.signatures[name]

        def spec(info: Any) -> TensorSpec:
            dtype = self._dtype(info.name, op_defs)
            return (
                replace(read_spec(info), dtype=NUMPY_TYPES.get(dtype)) if dtype else read_spec(info)
            )

        return Signature(
            inputs={key: spec(info) for key, info in sorted(definition.inputs.items())},
            outputs={key: spec(info) for key, info in sorted(definition.outputs.items())},
            defaults={
                key: tensor_proto.decode(v, 1 << 31) for key, v in definition.defaults.items()
            },
            method_name=definition.method_name,
        )

    def _dtype(self, tensor: str, op_defs: Callable[[str], Any]) -> int:
        """0 if it is not known."""
        if not (node := self.nodes.get(node_name(tensor))):
            return 0
        if node.op == "Placeholder":
            return int(node.attr["dtype"].type)
        definition, types = op_defs(node.op), list[int]()
        for arg in definition.output_arg if definition else ():
            attrs = {each.name: each.default_value for each in definition.attr} | dict(node.attr)
            one = [attrs[arg.type_attr].type if arg.type_attr else arg.type]
            count = attrs[arg.number_attr].i if arg.number_attr else 1
            types += attrs[arg.type_list_attr].list.type if arg.type_list_attr else one * count
        index = int(tensor.partition(":")[2] or 0)
        return int(types[index]) if index < len(types) else 0


def _names(infos: Mapping[str, Any]) -> dict[str, str]:
    return {key: infos[key].name for key in sorted(infos)}


def _called(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        if value.func.name:
            yield value.func.name
        yield from (function.name for function in value.list.func)
