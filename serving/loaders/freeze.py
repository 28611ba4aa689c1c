"""Rewrites a graph so that variables which are only read become constants.

Grappler can then fold them and oneDNN can cache them. TensorFlow keeps about five copies of a
constant and one of a variable, so only the smallest variables are frozen, up to a fixed budget.
"""

import math
from collections.abc import Mapping
from typing import Any

from serving.errors import unusable
from serving.loaders.graph import node_name
from serving.protocol import tensor_proto
from serving.protocol.signature import NUMPY_TYPES, STRING, Tensor

BUDGET_BYTES = 16 << 20


def _reads(graph_def: Any) -> dict[str, list[Any]]:
    """For each variable whose handle goes nowhere else, the ops that read it."""
    users: dict[str, list[Any]] = {}
    for node in graph_def.node:
        for tensor in node.input:
            if not tensor.startswith("^"):
                users.setdefault(node_name(tensor), []).append(node)
    reads = {}
    for variable in (node for node in graph_def.node if node.op == "VarHandleOp"):
        ends: list[Any] = []
        todo = [variable]
        while todo:
            for user in users.get(todo.pop().name, ()):
                (todo if user.op == "Identity" else ends).append(user)
        if ends and all(end.op == "ReadVariableOp" for end in ends):
            reads[variable.name] = ends
    return reads


def choose(graph_def: Any, budget: int = BUDGET_BYTES) -> list[str]:
    """The variables to freeze."""
    reads, sizes = _reads(graph_def), []
    for node in graph_def.node:
        if node.name in reads:
            dtype, shape = NUMPY_TYPES.get(node.attr["dtype"].type), node.attr["shape"].shape
            dims = [dim.size for dim in shape.dim]
            if dtype is not None and dtype != STRING and not shape.unknown_rank and -1 not in dims:
                sizes.append((math.prod(dims) * dtype.itemsize, node.name))
    chosen = []
    for size, name in sorted(sizes):
        if (budget := budget - size) >= 0:
            chosen.append(name)
    return chosen


def rewrite(graph_def: Any, values: Mapping[str, Tensor]) -> None:
    """Make `graph_def` a copy that can live beside its original and share what is not frozen."""
    reads = _reads(graph_def)
    for node in list(graph_def.node):
        node.attr.pop("_class", None)
        if node.op in ("VarHandleOp", "VariableV2"):
            node.attr["shared_name"].s = node.attr["shared_name"].s or node.name.encode()
        elif "shared_name" in node.attr and not node.attr["shared_name"].s:
            raise unusable(f"{node.name} holds state that a frozen graph could not share")
    for name, value in values.items():
        constant = graph_def.node.add(name=f"{name}/tenserve_value", op="Const")
        constant.attr["value"].tensor.ParseFromString(tensor_proto.encode(value, as_content=True))
        dtype = constant.attr["dtype"].type = constant.attr["value"].tensor.dtype
        for read in reads[name]:
            read.op, read.input[0] = "Identity", constant.name
            read.ClearField("attr")
            read.attr["T"].type = dtype
