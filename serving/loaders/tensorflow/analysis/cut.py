"""Finds the dense region that another runtime could run in one piece."""

from collections import Counter
from dataclasses import dataclass

from serving.loaders.tensorflow.analysis.dense import PRODUCTS, find_regions
from serving.loaders.tensorflow.analysis.program import Body, Node, Ref

_FLOAT32 = 1
# These join two stretches of dense layers. They move values exactly, or are reductions.
_BRIDGES = frozenset({"Pad", "Mean", "ConcatV2", "Softmax"})
_PASS_ON = {"Identity", "IdentityN", "NoOp"}
_OLD_CONTROL_FLOW = {"Enter", "RefEnter", "Switch", "RefSwitch"}


@dataclass(frozen=True)
class Cut:
    nodes: list[Node]  # Each comes after its inputs.
    inputs: list[Ref]
    weights: list[Ref]
    outputs: list[Ref]
    waits: list[Node]  # Must have run before it does, such as asserts.
    variables: list[Node]  # Those that its weights come from.
    reads: list[Node]  # All that the graph computes from variables alone.
    is_all: bool  # The rest of the graph only passes tensors on.


def find_cut(body: Body) -> Cut | None:
    """The part with the most products, such that no path leaves it and comes back."""
    if any(node.op in _OLD_CONTROL_FLOW for node in body.nodes):
        return None  # Any node might be inside a loop or a branch.
    regions = find_regions(body, _BRIDGES)
    dense = {node for node in regions.nodes if node.attr("T").type == _FLOAT32}
    # How often, at most, a path to a node has left the dense nodes.
    exits: dict[Node, int] = {}
    for node in body.nodes:
        sources = [source for source, _ in node.inputs] + node.controls
        left = (exits.get(each, 0) + (each in dense and node not in dense) for each in sources)
        exits[node] = max(left, default=0)
    products = Counter(exits[node] for node in dense if node.op in PRODUCTS)
    if not products:
        return None
    level = max(sorted(products), key=products.__getitem__)
    nodes = [node for node in body.nodes if node in dense and exits[node] == level]
    inside = set(nodes)
    given = dict.fromkeys(ref for node in nodes for ref in node.inputs if ref[0] not in inside)
    used = [ref for node in body.nodes if node not in inside for ref in node.inputs] + body.results
    weights = [ref for ref in given if ref[0] in regions.weights]
    variables = (each for source, _ in weights for each in regions.weights[source])
    return Cut(
        nodes=nodes,
        inputs=[ref for ref in given if ref[0] not in regions.weights],
        weights=weights,
        outputs=list(dict.fromkeys(ref for ref in used if ref[0] in inside)),
        waits=list(dict.fromkeys(c for node in nodes for c in node.controls if c not in inside)),
        variables=list(dict.fromkeys(variables)),
        reads=[node for node, held in regions.weights.items() if held],
        is_all=all(n in inside or n in regions.weights or n.op in _PASS_ON for n in body.nodes),
    )
