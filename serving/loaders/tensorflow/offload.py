"""Runs a signature in three steps: TensorFlow, its dense region on OpenVINO, and TensorFlow again.

OpenVINO answers only inputs like those that it was checked on. TensorFlow runs every other call
whole, so errors, NaN and infinity are TensorFlow's own.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from serving import machine
from serving.core.tensors import Tensor, TensorSpec, within_rounding
from serving.errors import unusable
from serving.loaders.tensorflow import copies, openvino, runtime
from serving.loaders.tensorflow.analysis.bridges import FLOAT32, LARGEST
from serving.loaders.tensorflow.analysis.cut import Cut, find_cut
from serving.loaders.tensorflow.analysis.program import Ref, link, origins
from serving.loaders.tensorflow.graph import Graph, pruned
from serving.loaders.tensorflow.paged import Paged
from serving.priority import at_normal_priority
from serving.protocol import protos, tensor_proto
from serving.protocol.signature import PROTO_TYPES

_COPIES_WHILE_CONVERTING = 6
_MAX_WEIGHT_BYTES = 1 << 30  # They pass through a protobuf.
_MAX_SHAPES, _MAX_SEQUENCE_SHAPES, _MAX_VALUES = 64, 8192, 4 << 20
Shapes = tuple[tuple[int, ...], ...]


def _is_within(tensor: Tensor, limit: float) -> bool:
    return bool(tensor.size and tensor.min() >= -limit and tensor.max() <= limit)


def _shapes(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(map(np.shape, tensors))


def _vary(specs: list[TensorSpec]) -> bool:
    """In more than their rows."""
    return any(-1 in (spec.shape or ())[1:] for spec in specs)


def _kind(shapes: Shapes) -> Shapes:
    """Equal for inputs that differ only in a number of rows which they all share."""
    rows = {shape[0] for shape in shapes}
    return shapes if len(rows) > 1 else tuple((-1, *shape[1:]) for shape in shapes)


def _agree(expected: Sequence[Tensor], got: Sequence[Tensor]) -> bool:
    pairs = zip(map(np.asarray, expected), map(np.asarray, got), strict=True)
    return all(within_rounding({"": one}, {"": other}) for one, other in pairs)


@dataclass
class Converter:
    """Converts the regions of one session. Signatures with equal regions share a network."""

    session: runtime.Session
    graph: Graph
    inlined: Any
    cpus: int
    networks: dict[tuple[bytes, str], openvino.Network] = field(default_factory=dict)
    checked: set[openvino.Network] = field(default_factory=set)

    def network(self, cut: Cut, specs: list[TensorSpec], precision: str) -> openvino.Network:
        sizes = [[dim.size for dim in each.attr("shape").shape.dim] for each in cut.variables]
        size = sum(4 * abs(math.prod(each)) for each in sizes)
        if size > min(_MAX_WEIGHT_BYTES, machine.free_memory() / _COPIES_WHILE_CONVERTING):
            raise unusable("its weights are too large to convert")
        graph_def = self._region(cut, specs)
        key = hashlib.sha256(graph_def).digest(), precision
        if key not in self.networks:
            # It starts threads, which inherit its priority.
            make = partial(openvino.Network, graph_def, self.cpus, precision, _vary(specs))
            self.networks[key] = at_normal_priority(make)
        return self.networks[key]

    def _region(self, cut: Cut, specs: list[TensorSpec]) -> bytes:
        """A GraphDef of the region alone, whose names do not depend on the signature."""
        region, names = protos.GraphDef(versions=self.inlined.versions), dict[Ref, str]()
        for ref, spec in zip(cut.inputs, specs, strict=True):
            node = region.node.add(name=f"input_{len(names)}", op="Placeholder")
            node.attr["dtype"].type, names[ref] = PROTO_TYPES[np.dtype(spec.dtype)], node.name
            for size in spec.shape or ():
                node.attr["shape"].shape.dim.add(size=size)
        tensors = list(map(copies.tensor_name, cut.weights))
        values = copies.compute(self.session, self.inlined, tensors) if tensors else []
        for ref, value in zip(cut.weights, values, strict=True):
            if not _is_within(value, cut.limits[ref]):
                raise unusable("a weight is huge or not finite")
            node = region.node.add(name=f"weight_{len(names)}", op="Const")
            node.attr["value"].tensor.ParseFromString(tensor_proto.encode(value, as_content=True))
            node.attr["dtype"].type, names[ref] = node.attr["value"].tensor.dtype, node.name
        for each in cut.nodes:
            inputs = [names[ref] for ref in each.inputs]
            node = region.node.add(name=f"op_{len(names)}", op=each.op, input=inputs)
            names[each, 0] = node.name
            for attr in each.definition.attr:
                node.attr[attr.name].CopyFrom(each.attr(attr.name))
        for number, ref in enumerate(cut.outputs):
            node = region.node.add(name=f"output_{number}", op="Identity", input=[names[ref]])
            node.attr["T"].type = FLOAT32
        return bytes(region.SerializeToString(deterministic=True))


class Split:
    """One signature, split around its dense region."""

    def __init__(self, converter: Converter, signature: str, samples: list[list[Tensor]]) -> None:
        """Raises unless OpenVINO computes the region as TensorFlow does.

        Past the rows, only those sizes may vary in which the samples differ.
        """
        graph, session = converter.graph, converter.session
        self._session, self._feeds = session, list(graph.feeds[signature].values())
        fetches = list(graph.fetches[signature].values())
        copy = pruned(converter.inlined, self._feeds + fetches)
        if not (cut := find_cut(body := link(copy, self._feeds, fetches, runtime.op_def))):
            raise unusable("it has no dense region")
        copies.cut_waits(copy, [node.name for node in cut.reads])
        self.cut, self._prefix = cut, session.new_prefix()
        copies.add(session, graph, copy, self._prefix)
        inputs = list(map(copies.tensor_name, cut.inputs))
        self._outputs = list(map(copies.tensor_name, cut.outputs))
        waits = [node.name for node in cut.waits]
        self.paged: Paged | None = None  # TensorFlow's copy of the weights, if it is in a file.
        self._limits = [cut.limits[ref] for ref in cut.inputs]
        self._seen: set[Shapes] = set()
        self._agree = _agree
        self._on_tensorflow = cache(
            partial(session.compile, self._feeds, self._outputs, self._prefix)
        )
        self._same: dict[str, str] = {}
        if cut.is_all:  # TensorFlow need not run, only to pass tensors on.
            for name, ref in zip(inputs + fetches, cut.inputs + body.results, strict=True):
                while ref not in cut.outputs and (copied := origins(ref)):
                    ref = copied[0]
                self._same[name] = copies.tensor_name(ref)
        fed = [self._same.get(each, each) for each in inputs]
        self._before = session.compile(
            self._feeds, fed, self._prefix, targets=waits * (not cut.is_all)
        )
        given, other = self._before(samples[0]), self._before(samples[-1])
        if not given or () in _shapes(given):
            raise unusable("an input of its dense region has no rows")
        self._specs = list(map(_spec, given, other))
        self._largest = list(map(_extent, given, self._specs))
        self._max_shapes = _MAX_SEQUENCE_SHAPES if _vary(self._specs) else _MAX_SHAPES
        self._verdicts = {_kind(_shapes(given)): True}
        self.network = converter.network(cut, self._specs, "f32")
        if self.network not in converter.checked:
            self._check(copy, inputs, given)
            converter.checked.add(self.network)

    def _check(self, copy: Any, inputs: list[str], given: list[Tensor]) -> None:
        prefix = copies.add_alone(self._session, copy, self._outputs)
        region = self._session.compile(inputs, self._outputs, prefix)
        random = np.random.default_rng(0)
        noise = [np.asarray(random.uniform(-1, 1, each.shape), each.dtype) for each in given]
        for values, one_thread in (given, False), (noise, False), (noise, True):
            if not _agree(region(values), self.network(values, one_thread)):
                raise unusable("OpenVINO's results differ")
        at_the_limit = region([np.asarray(each * LARGEST, each.dtype) for each in noise])
        if not all(np.isfinite(each).all() for each in at_the_limit):
            raise unusable("its dense region can overflow")

    def use_bfloat16(self, converter: Converter) -> None:
        self.network = converter.network(self.cut, self._specs, "bf16")
        self._agree = lambda expected, got: _shapes(expected) == _shapes(got)

    def compile(
        self, fetches: list[str], make_whole: Callable[[], runtime.Compiled]
    ) -> list[tuple[runtime.Compiled, bool]]:
        """A way to run on all threads, and one on a single thread.

        `make_whole` gives what computes the same with TensorFlow alone.
        """
        whole, fetches = cache(make_whole), [self._same.get(each, each) for each in fetches]
        after = self._session.compile(self._feeds + self._outputs, fetches, self._prefix)

        def call(one_thread: bool, values: Sequence[Tensor]) -> list[Tensor]:
            with suppress(RuntimeError, *runtime.ERRORS):
                if results := self._run_region(values, one_thread):
                    return after([*values, *results])
            return whole()(values)

        return [(partial(call, each), each) for each in (False, True)]

    def _run_region(self, values: Sequence[Tensor], one_thread: bool) -> list[Tensor] | None:
        """None if the whole call is for TensorFlow."""
        given = self._before(values)
        if not (self._suits(given) and self._verdicts.get(kind := _kind(_shapes(given)), True)):
            return None
        results = self.network(given, one_thread)
        if not all(np.isfinite(each).all() for each in results):
            return None
        if self._verdicts.get(kind):
            return results
        # The first call of its length, which the two runtimes might treat differently.
        expected = self._on_tensorflow()(values)
        self._verdicts[kind] = self._agree(expected, results) and self._verdicts.get(kind, True)
        if self.paged:
            self.paged.evict()
        return expected

    def _suits(self, given: list[Tensor]) -> bool:
        """OpenVINO keeps code for each shape that it has seen, and memory for the largest."""
        if not all(map(_is_within, given, self._limits)):
            return False
        if (shapes := _shapes(given)) in self._seen:
            return True
        for tensor, spec, largest in zip(given, self._specs, self._largest, strict=True):
            if not spec.fits(tensor.shape) or _extent(tensor, spec) > max(_MAX_VALUES, largest):
                return False
        if len(self._seen) < self._max_shapes:
            self._seen.add(shapes)
        return shapes in self._seen


def _extent(tensor: Tensor, spec: TensorSpec) -> int:
    """Its values, or those of two heads' attention scores, which grow as its length squared."""
    sizes = zip(tensor.shape[1:], (spec.shape or ())[1:], strict=True)
    length = max((size for size, declared in sizes if declared < 0), default=0)
    return max(tensor.size, 2 * len(tensor) * length**2)


def _spec(one: Tensor, other: Tensor) -> TensorSpec:
    sizes = [a if a == b else -1 for a, b in zip(one.shape, other.shape, strict=True)]
    return TensorSpec(one.dtype, (-1, *sizes[1:]))


def page_out(converter: Converter, splits: Sequence[Split]) -> Paged | None:
    """Move TensorFlow's copy of the regions' variables into a file. It is seldom read again."""
    names = {node.name for split in splits for node in split.cut.variables}
    handles = [node for node in converter.inlined.node if node.name in names]
    if not handles:
        return None
    session, access = converter.session, protos.GraphDef(node=handles)
    for handle in handles:
        name = handle.name
        access.node.add(name=f"{name}/old", op="ReadVariableOp", input=[name])
        access.node.add(name=f"{name}/new", op="Placeholder")
        access.node.add(name=f"{name}/set", op="AssignVariableOp", input=[name, f"{name}/new"])
        for node in access.node[-3:]:
            node.attr["dtype"].type = handle.attr["dtype"].type
    for node in access.node[: len(handles)]:
        del node.input[:]
    session.extend(access.SerializeToString(), prefix := session.new_prefix())

    def each(step: str) -> list[str]:
        return [f"{prefix}/{handle.name}/{step}" for handle in handles]

    paged = Paged(list(map(np.asarray, session.callable((), each("old:0"))(()))))
    session.callable(each("new:0"), (), each("set"))(paged.arrays)
    for split in splits:
        split.paged = paged
    return paged
