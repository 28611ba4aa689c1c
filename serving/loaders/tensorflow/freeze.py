"""Makes a copy of a graph in which the weights of dense regions are constants.

What a region needs of its variables, such as a batch norm's scale, is then computed once, and
oneDNN can cache it. No other op gets a constant: Grappler would turn a division by one into a
multiplication, and reorder sums. TensorFlow keeps about five copies of a constant and one of a
variable, so only the smallest tensors are frozen.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from serving.core.tensors import Tensor
from serving.errors import unusable
from serving.loaders.tensorflow import runtime
from serving.loaders.tensorflow.analysis.dense import find_regions, foldable
from serving.loaders.tensorflow.analysis.program import Node, Ref, link
from serving.loaders.tensorflow.graph import Graph, node_name, pruned
from serving.protocol import protos, tensor_proto

PREFIX, _SCRATCH = "tenserve_frozen", "tenserve_folding"
# Biases and batch norms fit. Freezing the large weights as well makes a run only about 5% faster.
_FROZEN_BYTES = 1 << 20
_MAX_GRAPH_BYTES = 64 << 20


def add_frozen_copy(session: runtime.Session, graph: Graph) -> list[Tensor]:
    """Extend the session with the copy, under PREFIX. Returns the constants."""
    feeds, fetches = (
        [tensor for side in sides.values() for tensor in side.values()]
        for sides in (graph.feeds, graph.fetches)
    )
    copy = _inlined(graph.meta.graph_def, set(map(node_name, feeds + fetches)))
    regions = find_regions(link(copy, dict.fromkeys(feeds), fetches, runtime.op_def))
    users = foldable(regions)
    chosen = _smallest({ref: max(map(_size, regions.weights[ref[0]])) for ref in users})
    if not chosen:
        raise unusable("no dense region has small weights")
    _share_state(copy)
    values = _compute(session, copy, [f"{node.name}:{index}" for node, index in chosen])
    by_name = {node.name: node for node in copy.node}
    for number, (ref, value) in enumerate(zip(chosen, values, strict=True)):
        constant = copy.node.add(name=f"tenserve_constant_{number}", op="Const")
        constant.attr["value"].tensor.ParseFromString(tensor_proto.encode(value, as_content=True))
        constant.attr["dtype"].type = constant.attr["value"].tensor.dtype
        for user, place in users[ref]:
            by_name[user.name].input[place] = constant.name
    _cut_waits(copy, [node.name for node, variables in regions.weights.items() if variables])
    session.extend(copy.SerializeToString(), PREFIX)
    return values


def _inlined(original: Any, keep: set[str]) -> Any:
    """A copy of what computes the nodes `keep`, with its calls written out."""
    if original.ByteSize() > _MAX_GRAPH_BYTES:
        raise unusable("the graph is too large")
    if not any(node.op == "VarHandleOp" for node in original.node):
        raise unusable("it has no resource variables")
    serialized = runtime.inline_functions(pruned(original, keep).SerializeToString(), keep)
    copy = pruned(protos.GraphDef.FromString(serialized), keep)
    known = {function.signature.name for function in original.library.function}
    for index in reversed(range(len(copy.library.function))):
        if copy.library.function[index].signature.name in known:
            del copy.library.function[index]  # The session has it.
    return copy


def _size(variable: Node) -> float:
    shape = variable.attr("shape").shape
    dims = [dim.size for dim in shape.dim]
    return math.inf if shape.unknown_rank or -1 in dims else 4 * math.prod(dims)


def _smallest(sizes: dict[Ref, float]) -> list[Ref]:
    chosen, room = [], float(_FROZEN_BYTES)
    for ref in sorted(sizes, key=lambda ref: (sizes[ref], ref[0].name)):
        if (room := room - sizes[ref]) >= 0:
            chosen.append(ref)
    return chosen


def _share_state(copy: Any) -> None:
    """Make the copy use its original's variables and tables."""
    for node in copy.node:
        node.attr.pop("_class", None)
        if node.op in ("VarHandleOp", "VariableV2"):
            node.attr["shared_name"].s = node.attr["shared_name"].s or node.name.encode()
        elif "shared_name" in node.attr and not node.attr["shared_name"].s:
            raise unusable(f"{node.name} holds state that a frozen graph could not share")


def _compute(session: runtime.Session, copy: Any, tensors: list[str]) -> list[Tensor]:
    """With TensorFlow's own kernels, so that they are the bits that a run would compute."""
    alone = protos.GraphDef(node=copy.node, versions=copy.versions)
    for node in alone.node:
        node.input[:] = [tensor for tensor in node.input if not tensor.startswith("^")]
    session.extend(pruned(alone, tensors).SerializeToString(), _SCRATCH)
    call = session.callable((), [f"{_SCRATCH}/{tensor}" for tensor in tensors])
    return [np.asarray(value) for value in call(())]


def _cut_waits(copy: Any, weights: Iterable[str]) -> None:
    """A function waits for each read that it makes, which would keep the unused ones running."""
    waits = {f"^{name}" for name in weights}
    for node in copy.node:
        if node.op == "NoOp" and any(tensor not in waits for tensor in node.input):
            node.input[:] = [tensor for tensor in node.input if tensor not in waits]
        elif node.op == "NoOp":
            del node.input[1:]
