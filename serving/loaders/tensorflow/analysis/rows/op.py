"""One use of an op, as a rule sees it, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from serving.loaders.tensorflow.analysis.program import Node
from serving.loaders.tensorflow.analysis.rows.values import (
    Coordinates,
    Dim,
    Index,
    Kind,
    Mixes,
    Role,
    Shape,
    Size,
    Unproven,
    Value,
    fresh,
    product,
    require,
    varies,
)

MAX_CONTENT = 64  # Elements.
INDEX_TYPES = (3, 9)  # DT_INT32 and DT_INT64.


@dataclass(frozen=True)
class Op:
    node: Node
    inputs: Sequence[Value]

    def attr(self, name: str) -> Any:
        return self.node.attr(name)

    def shape(self, place: int = 0) -> Shape:
        """Of an input whose elements the op computes with."""
        value = self.inputs[place]
        if not value.is_plain:
            raise Mixes if value.counts_rows else Unproven
        return self.outline(place)

    def outline(self, place: int = 0) -> Shape:
        """The shape of an input of any role."""
        shape = self.inputs[place].shape
        if shape is None:
            raise Unproven
        return shape

    def shapes(self, stop: int | None = None) -> list[Shape]:
        return [self.shape(place) for place in range(len(self.inputs))[:stop]]

    def shared(self, *places: int) -> None:
        require(all(self.inputs[place].is_shared for place in places))

    def content(self, place: int) -> np.ndarray[Any, Any]:
        """The elements of a small tensor. Each that is only known as shared is a new symbol."""
        if (content := self.inputs[place].content) is not None:
            return content
        self.shared(place)
        shape: Any = self.outline(place)
        count = product(shape)
        if not isinstance(count, int) or count > MAX_CONTENT:
            raise Unproven
        return np.array([fresh(Kind.NUMBER) for _ in range(count)], object).reshape(shape)

    def ints(self, place: int) -> list[int]:
        values = list(self.content(place).flat)
        require(all(isinstance(each, int) for each in values))
        return values

    def axes(self, place: int, rank: int) -> list[int]:
        return [range(rank)[axis] for axis in self.ints(place)]

    def dims(self, place: int) -> Shape:
        """An input that gives the sizes of a result. A literal -1 stays."""
        return tuple(map(_as_dim, self.content(place).flat))

    def role(self, place: int, kind: type[Role]) -> Any:
        require(isinstance(self.inputs[place].role, kind))
        return self.inputs[place].role

    def coordinates(self, place: int) -> Coordinates:
        role = self.inputs[place].role
        if isinstance(role, Index) and self.outline(place)[1:] == (1,):
            return Coordinates((role.target,), role.covers)
        found: Coordinates = self.role(place, Coordinates)
        return found

    def is_zero(self, place: int) -> bool:
        content = self.inputs[place].content
        return content is not None and all(each == 0 for each in content.flat)


def _as_dim(number: Any) -> Dim:
    if not isinstance(number, Size):
        return int(number)
    if number.offset or number.factor < 0 or any(s.kind is Kind.NUMBER for s in number.symbols):
        require(not varies(number))
        return fresh()
    return number


def declared_shape(proto: Any) -> Shape | None:
    """From a TensorShapeProto."""
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else fresh() for dim in proto.dim)


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, dim: Dim) -> Shape:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], dim, *shape[axis:])


# Gives the op's first outputs. It raises Mixes or Unproven, or any error on a malformed node.
Rule = Callable[[Op], Value | list[Value]]
RULES: dict[str, list[Rule]] = {}


def rule(names: str, first: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule. Where an op has several, the first that proves something stands."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            rules = RULES.setdefault(name, [])
            rules.insert(0 if first else len(rules), function)
        return function

    return register
