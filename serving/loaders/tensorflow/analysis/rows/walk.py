"""Applies the rules to a graph, through its calls, branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from serving.loaders.tensorflow.analysis.effects import ASSIGNS, READERS
from serving.loaders.tensorflow.analysis.program import (
    BRANCHES,
    CALLS,
    FLOAT_TYPES,
    LOOPS,
    Body,
    Node,
    Ref,
)
from serving.loaders.tensorflow.analysis.rows import (  # noqa: F401  (They register their rules.)
    arithmetic,
    indexing,
    layers,
    lists,
    shapes,
    sparse,
)
from serving.loaders.tensorflow.analysis.rows.op import RULES, Op
from serving.loaders.tensorflow.analysis.rows.values import (
    AllRows,
    Below,
    Cursor,
    Dim,
    Items,
    Kind,
    Lost,
    Mixes,
    Shape,
    Unproven,
    Value,
    kinds,
    known,
    require,
)

State = Value | Lost
_MAX_PASSES, _MAX_STEPS = 20, 2_000_000
_REDUCTIONS = {"Sum", "Mean", "Prod", "Min", "Max", "EuclideanNorm", "Cumsum"}
# TensorFlow 1's control flow, and an input that the signature does not feed.
_UNFOLLOWED = {"Switch", "RefSwitch", "Merge", "RefMerge", "Enter", "RefEnter", "Placeholder"}
# The number of rows that these give depends on the data. The next ones make it regular again.
_RAGGED = ("Where", "Unique", "StringSplit", "NonMaxSuppression", "ListDiff", "RaggedRange")
_REGULAR = ("ToDense", "ToTensor", "Segment", "Scatter", "Bincount", "Stitch", "SparseReduce")


class Walk:
    def __init__(self) -> None:
        # A check, or an op that must run, which could pass on joined rows and fail on a caller's.
        self.doubts: list[Lost] = []
        self._fails = False  # A check has been met that is certain to fail.
        self._steps_left = _MAX_STEPS

    def body(self, body: Body, arguments: Sequence[State]) -> list[State]:
        # A node's first outputs, then what stands for the rest.
        outputs: dict[Node, Sequence[State]] = {
            node: [value] for node, value in zip(body.arguments, arguments, strict=True)
        }

        def state(ref: Ref) -> State:
            found = outputs.get(ref[0]) or [Lost(ref[0].op)]
            return found[min(ref[1], len(found) - 1)]

        for node in body.nodes:
            self._steps_left -= 1
            require(self._steps_left > 0)
            outputs[node] = self._node(node, [_input(node, ref, state) for ref in node.inputs])
            for control in node.controls:
                if not control.bodies and isinstance(before := state((control, 0)), Lost):
                    self.doubts.append(before)
        return [state(ref) for ref in body.results]

    def _node(self, node: Node, inputs: list[State]) -> Sequence[State]:
        if node.op == "IdentityN":
            return inputs
        if node.op in CALLS:
            return self.body(node.bodies[0], inputs)
        if node.op in BRANCHES:
            return self._branch(node, inputs[0], inputs[1:])
        if node.op in LOOPS:
            return self._loop(node, inputs)
        if node.op == "Assert":
            self._check(node, inputs[0])
            return [Value()]
        if any(isinstance(each, Lost) for each in inputs):
            return [_carry_on(node, inputs)]
        return _apply(Op(node, [each for each in inputs if isinstance(each, Value)]))

    def _check(self, node: Node, holds: State) -> None:
        if isinstance(holds, Lost):
            self.doubts.append(holds)
        elif not (holds.is_shared or isinstance(holds.role, AllRows)):
            self.doubts.append(Lost(node.op))
        elif _truth(holds) is False:
            self._fails = True

    def _give_up(self, node: Node, cause: State) -> list[State]:
        lost = cause if isinstance(cause, Lost) else Lost(node.op)
        if any(each.op == "Assert" for body in node.bodies for each in body.walk()):
            self.doubts.append(lost)
        return [lost]

    def _maybe(self, body: Body, arguments: Sequence[State]) -> tuple[list[State], bool]:
        """The results of a body that may not run, and whether it is certain to fail if it does."""
        before, self._fails = self._fails, False
        results = self.body(body, arguments)
        fails, self._fails = self._fails, before
        return results, fails

    def _branch(self, node: Node, chooser: State, inputs: list[State]) -> list[State]:
        is_if = node.op.endswith("If")
        if isinstance(chooser, Lost) or (is_if and chooser.shape != ()):
            return self._give_up(node, chooser)
        if is_if and isinstance(chooser.role, AllRows):
            # This is how an assertion is written: the joined run succeeds only if it holds.
            passing, failing = (
                [known(truth) if each is chooser else each for each in inputs]
                for truth in (True, False)
            )
            if self._maybe(node.bodies[1], failing)[1]:
                return self.body(node.bodies[0], passing)
        if not chooser.is_shared:
            return self._give_up(node, chooser)
        if is_if and (truth := _truth(chooser)) is not None:
            return self.body(node.bodies[not truth], inputs)
        results, *others = [self._maybe(body, inputs)[0] for body in node.bodies]
        for other in others:
            results = [_either(node, *pair) for pair in zip(results, other, strict=True)]
        return results

    def _loop(self, node: Node, inputs: list[State]) -> list[State]:
        condition, body = node.bodies
        states, settled, doubts = list(inputs), set[Dim](), len(self.doubts)
        for _ in range(_MAX_PASSES):
            (goes_on,) = self._maybe(condition, states)[0]
            if isinstance(goes_on, Lost) or not goes_on.is_shared:
                del self.doubts[doubts:]  # They came of taking the wrong kind of loop.
                return self._loop_over_rows(node, inputs) or self._give_up(node, goes_on)
            after = self._maybe(body, states)[0]
            wider = [_either(node, *pair, settled) for pair in zip(states, after, strict=True)]
            if all(a is b for a, b in zip(wider, states, strict=True)):
                return states
            states = wider
        return self._give_up(node, Lost(node.op))

    def _loop_over_rows(self, node: Node, inputs: list[State]) -> list[State] | None:
        """`tf.map_fn`: each step reads one row, and fills that row's place in some lists."""
        condition, body = node.bodies

        def arguments(cursor: Cursor) -> list[State]:
            return [_row_argument(node, place, each, cursor) for place, each in enumerate(inputs)]

        (goes_on,) = self._maybe(condition, arguments(Cursor()))[0]
        if isinstance(goes_on, Lost) or not isinstance(goes_on.role, Below):
            return None
        results = self._maybe(body, arguments(Cursor(goes_on.role.rows)))[0]
        final: list[State] = []
        for place, (start, end) in enumerate(zip(inputs, results, strict=True)):
            if _is_unchanged(body, place):
                final.append(start)
            elif isinstance(end, Lost):
                final.append(end)
            elif isinstance(end.role, Items) and end.role.filler == (node, place):
                final.append(replace(end, role=replace(end.role, filler=None)))
            else:
                final.append(Lost(node.op, mixes=True))
        return final


def _input(node: Node, ref: Ref, state: Callable[[Ref], State]) -> State:
    """A bincount's size is written `minimum(n, maximum(n, anything))`, which is `n`."""
    outer = ref[0]
    if node.op.endswith("Bincount") and outer.op == "Minimum" and ref == node.inputs[-2]:
        size, inner = state(outer.inputs[0]), outer.inputs[1][0]
        least = state(inner.inputs[0]) if inner.op == "Maximum" else None
        if isinstance(size, Value) and isinstance(least, Value) and size.content is not None:
            return size if np.array_equal(size.content, least.content) else state(ref)  # type: ignore[arg-type]
    return state(ref)


def _apply(op: Op) -> list[State]:
    node, shared = op.node, all(each.is_shared for each in op.inputs)
    definition = node.definition
    # A write that anything reads is an effect, and rules out joining by itself.
    repeatable = (
        node.op in READERS or node.op in ASSIGNS or (definition and not definition.is_stateful)
    )
    if node.bodies or not repeatable or node.op in _UNFOLLOWED:
        return [Lost(node.op)]
    rest = Value() if shared else Lost(node.op, ragged=node.op * node.op.startswith(_RAGGED))
    for rule in RULES.get(node.op, ()):
        try:
            found = rule(op)
            results = found if isinstance(found, list) else [found]
            if any(map(_has_two_axes_of_rows, results)):
                raise Mixes
            return [*[_attributed(each, op) for each in results], rest]
        except Mixes:
            rest = Lost(node.op, mixes=True)
        except (Unproven, LookupError, ValueError, TypeError, ArithmeticError, AssertionError):
            continue
    return [rest]


def _attributed(result: Value, op: Op) -> Value:
    """Name the op that gave a result its varying sizes, or took them away."""
    if any(result is each for each in op.inputs):
        return result
    varying = [dim for dim in result.shape or () if kinds(dim)]
    for each in op.inputs:
        if varying and varying == [dim for dim in each.shape or () if kinds(dim)]:
            return replace(result, op=each.op or op.node.op)
    return replace(result, op=op.node.op)


def _has_two_axes_of_rows(value: Value) -> bool:
    return sum(kind is not Kind.WIDTH for dim in value.shape or () for kind in kinds(dim)) > 1


def _carry_on(node: Node, inputs: list[State]) -> Lost:
    """Past an op that no rule knows, some others still show that joining is unsafe."""
    lost = worst([each for each in inputs if isinstance(each, Lost)])
    if lost.mixes:
        return lost
    if node.op.startswith(_RAGGED):
        return replace(lost, ragged=node.op)
    if any(word in node.op for word in _REGULAR):
        return replace(lost, ragged="")
    if node.op in _REDUCTIONS and node.attr("T").type in FLOAT_TYPES:
        axes = inputs[1]
        if isinstance(axes, Lost) or (axes.content is not None and 0 in axes.content):
            return Lost(node.op, mixes=True)
    return lost


def worst(found: Sequence[Lost]) -> Lost:
    return max(found, key=lambda each: (each.mixes, bool(each.ragged)))


def _truth(value: Value) -> bool | None:
    truth = value.content.item() if value.content is not None and value.shape == () else None
    return truth if isinstance(truth, bool) else None


def _either(node: Node, a: State, b: State, settled: set[Dim] | None = None) -> State:
    """What holds for a tensor that is `a` or `b`, by a choice that all runs share.

    It is `a` itself if that says no more. `settled` has the sizes that stand for any size already.
    """
    if isinstance(a, Lost) or isinstance(b, Lost):
        return worst([each for each in (a, b) if isinstance(each, Lost)])

    def shape(first: Shape | None, second: Shape | None) -> Shape | None:
        if settled is None:
            return lists.either(first, second)
        if first and second and len(first) == len(second):
            pairs = zip(first, second, strict=True)
            second = tuple(x if x in settled and not kinds(y) else y for x, y in pairs)
        wider = lists.either(first, second)
        settled.update(
            new for old, new in zip(first or (), wider or (), strict=False) if old != new
        )
        return wider

    try:
        content = a.content if np.array_equal(a.content, b.content) else None  # type: ignore[arg-type]
        require(content is not None or not (a.counts_rows or b.counts_rows))
        role = a.role if a.role == b.role else None
        if isinstance(a.role, Items) and isinstance(b.role, Items):
            require(replace(a.role, element=None) == replace(b.role, element=None))
            role = replace(a.role, element=shape(a.role.element, b.role.element))
        require(role or (replace(a, content=None).is_plain and replace(b, content=None).is_plain))
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            require(a.is_shared and b.is_shared)
            wider = Value(None, None, role)
        else:
            wider = Value(shape(a.shape, b.shape), content, role)
    except Unproven:
        return Lost(node.op)
    return a if (wider.shape, wider.role) == (a.shape, a.role) and content is a.content else wider


def _source(ref: Ref) -> Node:
    while ref[0].op == "Identity":
        ref = ref[0].inputs[0]
    return ref[0]


def _is_unchanged(body: Body, place: int) -> bool:
    return _source(body.results[place]) is body.arguments[place]


def _row_argument(loop: Node, place: int, start: State, cursor: Cursor) -> State:
    """A loop variable, as one step of a loop over rows sees it."""
    body = loop.bodies[1]
    if isinstance(start, Lost) or _is_unchanged(body, place):
        return start
    if isinstance(start.role, Items) and kinds(start.role.length) == [Kind.ROWS]:
        empty = Items(start.role.length, None, start.role.declared, filler=(loop, place))
        return replace(start, role=empty)
    step = _source(body.results[place])
    if step.op in ("Add", "AddV2") and _source(step.inputs[0]) is body.arguments[place]:
        increment = _source(step.inputs[1])
        one = _apply(Op(increment, []))[0] if increment.op == "Const" else Value()
        if isinstance(one, Value) and _is_scalar(one, 1) and _is_scalar(start, 0):
            return Value((), role=cursor)
    return Lost(loop.op, mixes=True)  # It carries something from one row to the next.


def _is_scalar(value: Value, number: int) -> bool:
    return value.content is not None and value.shape == () and value.content.item() == number
