"""What is known of a tensor: how its value in a joined run relates to those in callers' own runs.

A tensor with no varying size in its shape is *shared*: it is the same in all of these runs. One
with an axis of rows is the callers' tensors, joined along that axis. A `Role` amends that.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from itertools import count
from typing import Any

import numpy as np


class Mixes(Exception):
    """An op computes across callers."""


class Unproven(Exception):
    """A rule does not cover this use of its op."""


def require(condition: object) -> None:
    if not condition:
        raise Unproven


class Kind(Enum):
    FIXED = auto()  # A size that is the same in every run.
    NUMBER = auto()  # The same, but it may be negative.
    ROWS = auto()  # The sum of the callers' sizes, of which none is 0.
    ENTRIES = auto()  # The sum of the callers' sizes, which depend on their data.
    POOL = auto()  # Rows that are reordered, or that callers share. Each is still one row's work.
    WIDTH = auto()  # The largest of the callers' sizes. A caller's own run has a prefix.


@dataclass(frozen=True, order=True)
class Symbol:
    kind: Kind = field(compare=False)
    origin: Any = field(default=None, compare=False)
    number: int = field(default_factory=count().__next__)


@dataclass(frozen=True)
class Size:
    """A factor times some symbols, plus an offset. Among an axis's factors, rows are outermost."""

    symbols: tuple[Symbol, ...]
    factor: int = 1
    offset: int = 0


Dim = int | Size
Shape = tuple[Dim, ...]


def fresh(kind: Kind = Kind.FIXED, origin: Any = None) -> Size:
    return Size((Symbol(kind, origin),))


def kinds(dim: object) -> list[Kind]:
    """Those of its symbols that differ between runs."""
    symbols = dim.symbols if isinstance(dim, Size) else ()
    return [each.kind for each in symbols if each.kind not in (Kind.FIXED, Kind.NUMBER)]


def varies(*dims: object) -> bool:
    return any(map(kinds, dims))


def is_joined(dim: object) -> bool:
    """Whether an axis of this size is the callers' axes, one after another."""
    return kinds(dim) in ([Kind.ROWS], [Kind.ENTRIES])


def across(*dims: Dim) -> None:
    """For the axes that an op computes along."""
    if varies(*dims):
        raise Mixes


def _parts(dim: Dim) -> tuple[int, Counter[Symbol]]:
    if isinstance(dim, int):
        return dim, Counter()
    require(not dim.offset)
    return dim.factor, Counter(dim.symbols)


def _size(factor: int, symbols: Counter[Symbol]) -> Dim:
    return Size(tuple(sorted(symbols.elements())), factor) if factor and symbols else factor


def times(a: Dim, b: Dim) -> Dim:
    (factor, symbols), (other_factor, other_symbols) = _parts(a), _parts(b)
    return _size(factor * other_factor, symbols + other_symbols)


def product(dims: Iterable[Dim]) -> Dim:
    one: Dim = 1
    return reduce(times, dims, one)


def divide(a: Dim, b: Dim) -> Dim | None:
    """None unless it is exact."""
    (factor, symbols), (other_factor, other_symbols) = _parts(a), _parts(b)
    if not other_factor or factor % other_factor or other_symbols - symbols:
        return None
    return _size(factor // other_factor, symbols - other_symbols)


def same(*dims: Dim) -> Dim:
    """For sizes that must be equal for an op to succeed. In a joined run, that may be by chance."""
    require(len(set(dims)) == 1 or not varies(*dims))
    return next((dim for dim in dims if isinstance(dim, int)), dims[0])


def same_shape(*shapes: Shape) -> Shape:
    return tuple(same(*dims) for dims in zip(*shapes, strict=True))


def broadcast(*shapes: Shape) -> Shape:
    rank, result = max(map(len, shapes)), []
    for dims in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        larger = [dim for dim in dims if dim != 1] or [1]
        dim = same(*larger)
        result.append(dim if isinstance(dim, int) or len(set(larger)) == 1 else fresh())
    return tuple(result)


class Role:
    """More that is known of a tensor."""


class Fact(Role):
    """A role that any rule may ignore."""


@dataclass(frozen=True)
class Index(Role):
    """Places along a joined axis, each within its own caller's part."""

    target: Dim
    covers: bool = False  # Every place is named.


@dataclass(frozen=True)
class Coordinates(Role):
    """Places in a tensor of shape `dense`. The first column is an Index."""

    dense: Shape
    covers: bool = False


@dataclass(frozen=True)
class Splits(Role):
    """Where each row's entries begin and end, or one of the two."""

    entries: Dim
    part: str = "both"


@dataclass(frozen=True)
class Lengths(Fact):
    """Each row's number of entries."""

    entries: Dim
    width: Dim = field(default_factory=lambda: fresh(Kind.WIDTH))


@dataclass(frozen=True)
class Positions(Fact):
    """0, 1, 2 and so on, along an axis of kind WIDTH."""


@dataclass(frozen=True)
class ZeroPadded(Fact):
    """Zero or false beyond each caller's own width."""

    true_count: Dim | None = None


@dataclass(frozen=True)
class Resource(Fact):
    """A variable, or a table, with the shape of its value."""

    shape: Shape | None


@dataclass(frozen=True)
class AllRows(Role):
    """If it is true in the joined run, it is true in each caller's."""


@dataclass(frozen=True, eq=False)
class Cursor(Role):
    """The counter of a loop over rows. What is computed from that row alone counts as shared."""

    rows: Dim | None = None


@dataclass(frozen=True)
class Below(Role):
    """Whether a Cursor has rows left."""

    rows: Dim


@dataclass(frozen=True)
class Items(Role):
    """A tensor list."""

    length: Dim
    element: Shape | None  # None until one is set.
    declared: Shape | None = None  # With -1 for any size.
    filler: object = None  # The variable of a loop over rows that it is being collected in.
    is_set: bool = False  # Each row's element has been.


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape | None = None  # Only a shared tensor's may be unknown.
    content: np.ndarray[Any, Any] | None = None  # For a small one. It may hold Sizes.
    role: Role | None = None
    op: str = ""  # The one that gave it its varying sizes, for messages.

    @property
    def counts_rows(self) -> bool:
        return self.content is not None and varies(*self.content.flat)

    @property
    def is_plain(self) -> bool:
        return not self.counts_rows and (self.role is None or isinstance(self.role, Fact))

    @property
    def is_shared(self) -> bool:
        if isinstance(self.role, Items):
            items = self.role
            return not varies(items.length, *(items.element or ()), *(items.declared or ()))
        return self.is_plain and not varies(*(self.shape or ()))


def known(content: Any) -> Value:
    array = np.array(content, object)
    return Value(array.shape, array)


@dataclass(frozen=True)
class Lost:
    """A tensor of which nothing is proven, and the op at which that began."""

    op: str
    mixes: bool = False
    ragged: str = ""  # An op that has since made its number of rows depend on the data.
