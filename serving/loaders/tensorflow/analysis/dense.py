"""Dense regions: float convolutions and matrix products, and the layers that follow them.

Only here may a result differ from TensorFlow's, by rounding.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from serving.loaders.tensorflow.analysis.program import FLOAT_TYPES, Body, Node, Ref

PRODUCTS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum"}
POOLS = {"MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"}
BATCH_NORMS = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
SUMS = {"Add", "AddV2", "Sub", "BiasAdd"}
_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus"}
MOVES = {"Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StopGradient"}
_ON_WEIGHTS = MOVES | SUMS | {"Const", "Cast", "Mul", "RealDiv", "Neg", "Rsqrt", "Sqrt"}


@dataclass(frozen=True)
class Regions:
    nodes: set[Node]
    # The tensors that need no input, each with the variables that it is computed from.
    weights: dict[Node, frozenset[Node]]


Joins = Callable[[Node, Regions], bool]


def find_weights(body: Body) -> dict[Node, frozenset[Node]]:
    weights: dict[Node, frozenset[Node]] = {}
    for node in body.nodes:
        sources = [source for source, _ in node.inputs]
        if node.op == "VarHandleOp":
            weights[node] = frozenset([node])
        elif node.op in {*_ON_WEIGHTS, "ReadVariableOp"} and all(s in weights for s in sources):
            weights[node] = frozenset().union(*[weights[source] for source in sources])
    return weights


def find_regions(body: Body, joins: Joins | None = None) -> Regions:
    """For a graph whose calls have been written out. Loops and branches are left alone.

    `joins` may admit further ops that have an operand from a region.
    """
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in body.nodes:
        for source, _ in node.inputs:
            users[source].append(node)
    regions = Regions(set(), find_weights(body))
    for node in body.nodes:
        if node not in regions.weights and _belongs(node, regions, users[node], joins):
            regions.nodes.add(node)
    return regions


def _belongs(node: Node, regions: Regions, users: list[Node], joins: Joins | None) -> bool:
    if "T" not in node.attrs or node.attrs["T"].type not in FLOAT_TYPES:
        return False
    if node.op in PRODUCTS:
        return True
    data = [source for source, _ in node.inputs if source not in regions.weights]
    if not any(source in regions.nodes for source in data):
        return False
    if joins and joins(node, regions):
        return True
    if node.op in SUMS:
        # Two shifts in a row could be reordered, and the smaller one lost. A residual sum is safe.
        beside = [_skip_moves(data[0]), *users]
        return len(data) == 2 or not any(_is_shift(each, regions) for each in beside)
    if node.op in BATCH_NORMS:
        return len(data) == 1 and not node.attr("is_training").b
    return len(data) == 1 and node.op in {"Mul", *_ACTIVATIONS, *POOLS, *MOVES}


def _is_shift(node: Node, regions: Regions) -> bool:
    return node.op in SUMS and any(source in regions.weights for source, _ in node.inputs)


def _skip_moves(node: Node) -> Node:
    while node.op in MOVES:
        node = node.inputs[0][0]
    return node


def foldable(regions: Regions) -> dict[Ref, list[tuple[Node, int]]]:
    """Each tensor that comes from variables alone, and the inputs in a region that it goes to."""
    found = defaultdict(list)
    for node in regions.nodes:
        for place, ref in enumerate(node.inputs):
            if regions.weights.get(ref[0]):
                found[ref].append((node, place))
    return dict(found)
