"""The ops between two stretches of dense layers that let another runtime run both in one piece.

They are those of pooling, layer normalization, GELU and masked attention. An activation there may
hide a NaN, so an op is admitted only in a form that makes none from moderate values.
"""

import math
from collections import defaultdict

from serving.loaders.tensorflow.analysis.dense import MOVES, PRODUCTS, SUMS, Regions, find_weights
from serving.loaders.tensorflow.analysis.program import Body, Node, Ref

FLOAT32, _INT32, _INT64, _BOOL = 1, 3, 9, 10
# No larger value may enter a region: its activations may turn an overflow's NaN into 0.
LARGEST = 1e9
# But for masks, which go straight to a softmax. One that is added must leave room for the sum.
_LARGEST_ADDED, _LARGEST_SELECTED = 1e32, 3.4028234663852886e38
_SQUARES = {"Square", "SquaredDifference"}
_ON_REGION = {"Pad", "Mean", "ConcatV2", "Softmax", "Mul", "Neg"}
_AFTER_A_CUBE = ["Mul", "AddV2", "Mul", "Tanh"]
_ROUNDING = {"Softmax", "Erf", "Erfc", *PRODUCTS}
_ON_SIZES = {"Pack", "ConcatV2", "Prod", "Mul", "AddV2", "Identity"}


class Bridges:
    def __init__(self, body: Body) -> None:
        self._weights = find_weights(body)
        self._users: dict[Node, list[Node | None]] = defaultdict(list)  # None is the caller.
        for source, _ in body.results:
            self._users[source].append(None)
        # What is computed from the shapes of floats. Either runtime can compute these for itself.
        self.sizes: set[Node] = set()
        for node in body.nodes:
            for source, _ in node.inputs:
                self._users[source] += [node] * (node.op != "Shape")
            if node not in self._weights and self._is_size(node):
                self.sizes.add(node)
        self._rounded = self._leading_to(body, _ROUNDING, {*SUMS, *MOVES, "Mul", "SelectV2"})
        self._summed = self._leading_to(body, PRODUCTS, {*SUMS, *MOVES, "Mul"})
        self._gates = self._leading_to(body, {"Mul"}, SUMS)
        self._variances = self._leading_to(body, {"Rsqrt"}, {*SUMS, "Mean", "Maximum"})
        self._scores = self._leading_to(body, {"Softmax"}, {*SUMS, "Identity"})

    def _is_size(self, node: Node) -> bool:
        sources = [source for source, _ in node.inputs]
        known = [each in self.sizes or each in self._weights for each in sources]
        if node.op == "Shape":
            return bool(node.attr("T").type == FLOAT32)
        if node.op in ("GatherV2", "StridedSlice"):
            return sources[0] in self.sizes and all(each in self._weights for each in sources[1:])
        if node.op == "LogicalAnd":  # Keras broadcasts a mask so.
            return not self.sizes.isdisjoint(sources)
        if node.op == "Fill":
            return all(known) and node.attr("T").type == _BOOL
        return node.op in _ON_SIZES and all(known) and node.attr("T").type in (_INT32, _INT64)

    def _leading_to(self, body: Body, ends: set[str], through: set[str]) -> set[Node]:
        """The nodes from which every path reaches one of `ends`, past only ops in `through`."""
        found: set[Node] = set()
        for node in reversed(body.nodes):
            users = self._users[node]
            if all(u and (u.op in ends or (u.op in through and u in found)) for u in users):
                found.add(node)
        return found

    def joins(self, node: Node, regions: Regions) -> bool:
        """For a float op with an operand from a region."""
        sources = [source for source, _ in node.inputs]
        if node.op in ("Reshape", "Transpose"):
            return sources[1] in self.sizes
        if node.op == "SelectV2":
            filler = _number(sources[2])
            finite = filler is not None and math.isfinite(filler)
            return finite and node in self._scores and sources[1] in regions.nodes
        if node.op == "Mul" and any(each.op == "Softmax" for each in sources):
            return node in self._rounded  # A mask again.
        if not regions.nodes.issuperset(each for each in sources if each not in self._weights):
            return False
        return node.op in _ON_REGION or self._is_in_a_layer(node, sources)

    def _is_in_a_layer(self, node: Node, sources: list[Node]) -> bool:
        """Elsewhere these ops could overflow, or lose what a later step depends on."""
        match node.op:
            case "Square" | "SquaredDifference" | "Maximum":
                return node in self._variances
            case "Rsqrt":
                return _is_positive(sources[0])
            case "RealDiv":  # Where the next step rounds anyway.
                return node in self._rounded and abs(_number(sources[1]) or 0) >= 1
            case "Erf" | "Erfc":  # Near 0 their results are coarse, which a GELU's sum absorbs.
                return node in self._gates and node in self._summed
            case "Pow":
                steps = self._following(node, len(_AFTER_A_CUBE))
                in_gelu = [each.op for each in steps] == _AFTER_A_CUBE
                return in_gelu and _number(sources[1]) == 3 and node.inputs[0] in steps[1].inputs
        return False

    def _following(self, node: Node, most: int) -> list[Node]:
        """Its only user, the only user of that, and so on."""
        match self._users[node]:
            case [Node() as user] if most:
                return [user, *self._following(user, most - 1)]
        return []

    def limit(self, ref: Ref, nodes: set[Node]) -> float:
        """How large the values of an input or weight of these nodes may be."""
        users = [node for node in self._users[ref[0]] if node in nodes and ref in node.inputs]
        if all(each.op == "SelectV2" and each.inputs[1] != ref for each in users):
            return _LARGEST_SELECTED
        if all(each.op in SUMS and each in self._scores for each in users):
            return _LARGEST_ADDED
        return LARGEST


def _number(node: Node) -> float | None:
    """The value of a float32 operand, if it is a scalar constant."""
    if node.op == "Cast":
        node = node.inputs[0][0]
    if node.op != "Const":
        return None
    tensor = node.attr("value").tensor
    if tensor.dtype not in (FLOAT32, _INT32) or tensor.tensor_shape.dim or tensor.tensor_content:
        return None
    return float([*tensor.float_val, *tensor.int_val, 0][0])  # A zero may be left out.


def _is_positive(node: Node) -> bool:
    """As a variance plus epsilon is."""
    if node.op not in ("Add", "AddV2"):
        return False
    (variance, _), (epsilon, _) = node.inputs
    if variance.op == "Maximum":
        at_least_zero = _number(variance.inputs[1][0]) == 0
    else:
        at_least_zero = variance.op == "Mean" and variance.inputs[0][0].op in _SQUARES
    return at_least_zero and (_number(epsilon) or 0) >= 1e-20
