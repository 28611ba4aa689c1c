"""Whether a run could go on for ever."""

from serving.loaders.tensorflow.analysis.program import (
    ARGUMENT,
    LOOPS,
    Body,
    Node,
    Ref,
    closure,
    condition,
    operands,
)

_SIZES = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorArraySizeV3")


def loops(body: Body) -> list[Node]:
    return [n for n in body.walk() if n.op in (*LOOPS, "LoopCond") or "Dataset" in n.op]


def is_open_ended(body: Body) -> bool:
    """Whether it has a loop whose end depends on an input's values, and not only on its shape."""
    found = loops(body)
    if any("Dataset" in node.op for node in found):
        return True
    deciding = closure([ref for node in found for ref in condition(node)], _values_behind)
    return any(node.op == ARGUMENT and not node.owner for node, _ in deciding)


def _values_behind(ref: Ref) -> list[Ref]:
    return [] if ref[0].op in _SIZES else operands(ref)
