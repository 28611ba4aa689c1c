"""Makes a second copy of a session's graph, with its calls written out, for rewriting."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from serving.core.tensors import Tensor
from serving.errors import unusable
from serving.loaders.tensorflow import runtime
from serving.loaders.tensorflow.analysis.program import BRANCHES, LOOPS, Ref
from serving.loaders.tensorflow.graph import Graph, node_name, pruned
from serving.protocol import protos

_MAX_GRAPH_BYTES = 64 << 20
_LOWER = "_lower_using_switch_merge"


def tensor_name(ref: Ref) -> str:
    node, index = ref
    return node.name if ":" in node.name else f"{node.name}:{index}"


def all_tensors(sides: dict[str, dict[str, str]]) -> list[str]:
    return [tensor for side in sides.values() for tensor in side.values()]


def inlined(graph: Graph) -> Any:
    """A GraphDef of what the signatures compute. Loops and branches stay single nodes."""
    keep = set(map(node_name, all_tensors(graph.feeds) + all_tensors(graph.fetches)))
    if graph.meta.graph_def.ByteSize() > _MAX_GRAPH_BYTES:
        raise unusable("the graph is too large")
    original = pruned(graph.meta.graph_def, keep)
    for nodes in (original.node, *[each.node_def for each in original.library.function]):
        for node in nodes:
            if _LOWER in node.attr and node.op in LOOPS + BRANCHES:
                node.attr[f"{_LOWER}_later"].b = node.attr[_LOWER].b
                del node.attr[_LOWER]
    serialized = runtime.inline_functions(original.SerializeToString(), keep)
    copy = pruned(protos.GraphDef.FromString(serialized), keep)
    for node in copy.node:
        if f"{_LOWER}_later" in node.attr:
            node.attr[_LOWER].b = node.attr[f"{_LOWER}_later"].b
    _share_state(copy)
    return copy


def _share_state(copy: Any) -> None:
    """Make the copy use its original's variables and tables."""
    for node in copy.node:
        node.attr.pop("_class", None)
        if node.op in ("VarHandleOp", "VariableV2"):
            node.attr["shared_name"].s = node.attr["shared_name"].s or node.name.encode()
        elif "shared_name" in node.attr and not node.attr["shared_name"].s:
            raise unusable(f"{node.name} holds state that a copy of the graph could not share")


def add(session: runtime.Session, graph: Graph, copy: Any, prefix: str) -> None:
    known = {function.signature.name for function in graph.meta.graph_def.library.function}
    new = [each for each in copy.library.function if each.signature.name not in known]
    added = protos.GraphDef(node=copy.node, versions=copy.versions, library={"function": new})
    session.extend(added.SerializeToString(), prefix)


def add_alone(session: runtime.Session, copy: Any, tensors: list[str]) -> str:
    """Add what computes `tensors`, less the ops that they only wait for. Returns its prefix."""
    alone, prefix = protos.GraphDef(node=copy.node, versions=copy.versions), session.new_prefix()
    for node in alone.node:
        node.input[:] = [tensor for tensor in node.input if not tensor.startswith("^")]
    session.extend(pruned(alone, tensors).SerializeToString(), prefix)
    return prefix


def compute(session: runtime.Session, copy: Any, tensors: list[str]) -> list[Tensor]:
    """Weights, by TensorFlow's own kernels, so that they are the bits that a run would get."""
    call = session.compile([], tensors, add_alone(session, copy, tensors))
    return [np.asarray(value) for value in call(())]


def cut_waits(copy: Any, weights: Iterable[str]) -> None:
    """A function waits for each read that it makes, which would keep the unused ones running."""
    waits = {f"^{name}" for name in weights}
    for node in copy.node:
        if node.op == "NoOp" and any(tensor not in waits for tensor in node.input):
            node.input[:] = [tensor for tensor in node.input if tensor not in waits]
        elif node.op == "NoOp":
            del node.input[1:]
