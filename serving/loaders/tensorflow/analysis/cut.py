"""Finds the dense region that another runtime could run in one piece."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from serving.loaders.tensorflow.analysis.bridges import FLOAT32, Bridges
from serving.loaders.tensorflow.analysis.dense import PRODUCTS, find_regions
from serving.loaders.tensorflow.analysis.program import Body, Node, Ref, closure

_PASS_ON = {"Identity", "IdentityN", "NoOp"}
_OLD_CONTROL_FLOW = {"Enter", "RefEnter", "Switch", "RefSwitch"}


@dataclass(frozen=True)
class Cut:
    nodes: list[Node]  # Each comes after its inputs.
    inputs: list[Ref]
    weights: list[Ref]
    limits: dict[Ref, float]  # On the size of the values of each input and weight.
    outputs: list[Ref]
    waits: list[Node]  # Must have run before it does, such as asserts.
    variables: list[Node]  # Those that its weights come from.
    reads: list[Node]  # All that the graph computes from variables alone.
    is_all: bool  # The rest of the graph only passes tensors on.


def find_cut(body: Body) -> Cut | None:
    """The part with the most products, such that no path leaves it and comes back."""
    if any(node.op in _OLD_CONTROL_FLOW for node in body.nodes):
        return None  # Any node might be inside a loop or a branch.
    bridges = Bridges(body)
    regions = find_regions(body, bridges.joins)
    dense = _most_products(body, {n for n in regions.nodes if n.attr("T").type == FLOAT32}, bridges)
    if not dense:
        return None
    # Each side computes the sizes that it needs, so only tensors pass between them.
    inside = _behind(dense, lambda node: _sources(node) & bridges.sizes)
    outside = _behind({n for n, _ in body.results} - dense, lambda n: _sources(n, True) - dense)
    nodes = [node for node in body.nodes if node in inside]
    given = dict.fromkeys(ref for node in nodes for ref in node.inputs if ref[0] not in inside)
    used = [ref for node in body.nodes if node in outside for ref in node.inputs] + body.results
    # A variance that overflows is a NaN, which a maximum may hide. As an output, it is seen.
    used += [ref for node in nodes if node.op == "Maximum" for ref in node.inputs]
    weights = [ref for ref in given if ref[0] in regions.weights]
    variables = (each for source, _ in weights for each in regions.weights[source])
    rest = outside | (set(body.nodes) - inside)
    return Cut(
        nodes=nodes,
        inputs=[ref for ref in given if ref[0] not in regions.weights],
        weights=weights,
        limits={ref: bridges.limit(ref, inside) for ref in given},
        outputs=list(dict.fromkeys(ref for ref in used if ref[0] in dense)),
        waits=list(dict.fromkeys(c for node in nodes for c in node.controls if c not in inside)),
        variables=list(dict.fromkeys(variables)),
        reads=[node for node, held in regions.weights.items() if held],
        is_all=all(node in regions.weights or node.op in _PASS_ON for node in rest),
    )


def _most_products(body: Body, dense: set[Node], bridges: Bridges) -> set[Node]:
    """Of the dense nodes, the level with the most: how often, at most, a path has left them."""
    exits: dict[Node, int] = {}
    within = set(dense)
    for node in body.nodes:
        sources = _sources(node, True)
        if node in bridges.sizes and not within.isdisjoint(sources):
            within.add(node)
        left = (exits.get(each, 0) + (each in within and node not in within) for each in sources)
        exits[node] = max(left, default=0)
    products = Counter(exits[node] for node in dense if node.op in PRODUCTS)
    level = max(sorted(products), key=products.__getitem__, default=None)
    return {node for node in dense if exits[node] == level}


def _sources(node: Node, with_controls: bool = False) -> set[Node]:
    return {source for source, _ in node.inputs}.union(node.controls if with_controls else ())


def _behind(roots: set[Node], step: Callable[[Node], set[Node]]) -> set[Node]:
    found = closure([(node, 0) for node in roots], lambda ref: [(n, 0) for n in step(ref[0])])
    return {node for node, _ in found}
