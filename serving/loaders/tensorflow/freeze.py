"""Makes a copy of a graph in which the weights of dense regions are constants.

What a region needs of its variables, such as a batch norm's scale, is then computed once, and
oneDNN can cache it. No other op gets a constant: Grappler would turn a division by one into a
multiplication, and reorder sums. TensorFlow keeps about five copies of a constant and one of a
variable, so only the smallest tensors are frozen.
"""

import math
from typing import Any

from serving.core.tensors import Tensor
from serving.errors import unusable
from serving.loaders.tensorflow import copies, runtime
from serving.loaders.tensorflow.analysis.dense import find_regions, foldable
from serving.loaders.tensorflow.analysis.program import Node, Ref, link
from serving.loaders.tensorflow.graph import Graph
from serving.protocol import protos, tensor_proto

PREFIX = "tenserve_frozen"
# Biases and batch norms fit. Freezing the large weights as well makes a run only about 5% faster.
_FROZEN_BYTES = 1 << 20


def add_frozen_copy(session: runtime.Session, graph: Graph, inlined: Any) -> list[Tensor]:
    """Extend the session with the copy, under PREFIX. Returns the constants."""
    copy = protos.GraphDef()
    copy.CopyFrom(inlined)
    feeds, fetches = copies.all_tensors(graph.feeds), copies.all_tensors(graph.fetches)
    regions = find_regions(link(copy, dict.fromkeys(feeds), fetches, runtime.op_def))
    users = foldable(regions)
    chosen = _smallest({ref: max(map(_size, regions.weights[ref[0]])) for ref in users})
    if not chosen:
        raise unusable("no dense region has small weights")
    values = copies.compute(session, copy, list(map(copies.tensor_name, chosen)))
    by_name = {node.name: node for node in copy.node}
    for number, (ref, value) in enumerate(zip(chosen, values, strict=True)):
        constant = copy.node.add(name=f"tenserve_constant_{number}", op="Const")
        constant.attr["value"].tensor.ParseFromString(tensor_proto.encode(value, as_content=True))
        constant.attr["dtype"].type = constant.attr["value"].tensor.dtype
        for user, place in users[ref]:
            by_name[user.name].input[place] = constant.name
    copies.cut_waits(copy, [node.name for node, variables in regions.weights.items() if variables])
    copies.add(session, graph, copy, PREFIX)
    return values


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
