"""A signature's graph as linked nodes, with a copy of each function at each place that calls it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

OpDefs = Callable[[str], Any]  # From an op's name to its OpDef, or None.
Ref = tuple["Node", int]  # One output of a node.
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
ARGUMENT = "_Arg"
FLOAT_TYPES = (1, 2, 14, 19)  # DT_FLOAT, DT_DOUBLE, DT_BFLOAT16 and DT_HALF.
_MAX_NODES, _MAX_DEPTH = 1_000_000, 64


class TooComplex(Exception):
    """The graph is too large, is recursive, or is malformed."""


@dataclass(eq=False, slots=True)
class Node:
    name: str
    op: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    definition: Any = None  # Its OpDef, if that is known.
    owner: "Node | None" = None  # The call, loop or branch that it is inside.
    inputs: list[Ref] = field(default_factory=list)
    controls: list["Node"] = field(default_factory=list)
    # A loop has its condition and then its body. An `If` has its `then` branch first.
    bodies: list["Body"] = field(default_factory=list)

    def attr(self, name: str) -> Any:
        """The AttrValue. An export may leave out those that have their default."""
        if name in self.attrs:
            return self.attrs[name]
        for each in self.definition.attr if self.definition else ():
            if each.name == name and each.HasField("default_value"):
                return each.default_value
        raise KeyError(name)

    def owners(self) -> Iterator["Node"]:
        node = self.owner
        while node:
            yield node
            node = node.owner


@dataclass(eq=False, slots=True)
class Body:
    arguments: list[Node]
    nodes: list[Node]  # Each comes after its inputs, except around a TensorFlow 1 loop.
    results: list[Ref]
    function: Any = None  # Its FunctionDef. A signature has none.

    def walk(self) -> Iterator[Node]:
        """Every node that may run, inside functions too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def origins(ref: Ref) -> list[Ref]:
    """The tensors that `ref` may be an unchanged copy of. Empty if its node computes it."""
    node, index = ref
    if node.op in ("Identity", ARGUMENT):
        return node.inputs
    if node.op == "IdentityN":
        return [node.inputs[index]]
    if node.op in LOOPS:
        return [node.inputs[index], node.bodies[1].results[index]]
    if node.op in CALLS + BRANCHES:
        return [body.results[index] for body in node.bodies]
    return []


def condition(node: Node) -> list[Ref]:
    """What decides whether, or how often, a node's bodies run."""
    if node.op in CALLS:
        return []
    if node.op in LOOPS:
        return node.bodies[0].results
    return node.inputs[:1] if node.op in BRANCHES else node.inputs


def operands(ref: Ref) -> list[Ref]:
    """The tensors that the value of `ref` is computed from."""
    node = ref[0]
    if copied := origins(ref):
        return copied + condition(node) if node.bodies else copied
    return node.inputs + [result for body in node.bodies for result in body.results]


def closure(roots: Iterable[Ref], step: Callable[[Ref], Iterable[Ref]]) -> set[Ref]:
    """`roots`, and all that repeated steps lead to."""
    seen = set(roots)
    todo = list(seen)
    while todo:
        for ref in step(todo.pop()):
            if ref not in seen:
                seen.add(ref)
                todo.append(ref)
    return seen


def producers(ref: Ref) -> set[Node]:
    """The nodes that may have computed a tensor, or that stand for a fed one."""
    return {each[0] for each in closure([ref], origins) if not origins(each)}


def link(graph_def: Any, feeds: Iterable[str], fetches: Iterable[str], op_defs: OpDefs) -> Body:
    """The part of a GraphDef that computes `fetches`. Its arguments are `feeds`."""
    try:
        return _Linker(graph_def, op_defs).signature(list(feeds), list(fetches))
    except (LookupError, ValueError) as error:
        raise TooComplex(f"the graph is malformed ({error!r})") from error


class _Linker:
    def __init__(self, graph_def: Any, op_defs: OpDefs) -> None:
        self._graph_def, self._op_defs = graph_def, op_defs
        self._functions = {f.signature.name: f for f in graph_def.library.function}
        self._nodes_left = _MAX_NODES

    def signature(self, feeds: list[str], fetches: list[str]) -> Body:
        arguments = [Node(name, ARGUMENT) for name in feeds]
        fed = {each.name.removesuffix(":0"): each for each in arguments}
        return self._body(self._graph_def.node, arguments, fed, fetches, (), None)

    def _body(
        self,
        node_defs: Iterable[Any],
        arguments: list[Node],
        fed: dict[str, Node],
        results: list[str],
        also_run: Iterable[str],
        owner: Node | None,
    ) -> Body:
        by_name = {each.name: each for each in node_defs}
        nodes: dict[str, Node] = {}
        ordered: list[Node] = []
        todo: list[str | Node] = [*results, *also_run]
        while todo:
            if isinstance(item := todo.pop(), Node):
                ordered.append(item)
            elif item.lstrip("^").removesuffix(":0") not in fed and _name(item) not in nodes:
                node = nodes[_name(item)] = self._node(by_name[_name(item)], owner)
                todo += node, *by_name[node.name].input

        def find(tensor: str) -> Ref:
            if argument := fed.get(tensor.removesuffix(":0")):
                return argument, 0
            return nodes[_name(tensor)], _output_index(nodes[_name(tensor)], tensor)

        for node in ordered:
            for tensor in by_name[node.name].input:
                if tensor.startswith("^"):
                    node.controls.append(find(tensor[1:])[0])
                else:
                    node.inputs.append(find(tensor))
            self._add_bodies(node, by_name[node.name].op)
        return Body(arguments, ordered, [find(tensor) for tensor in results])

    def _node(self, node_def: Any, owner: Node | None) -> Node:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise TooComplex(f"the graph has more than {_MAX_NODES} ops")
        if function := self._functions.get(node_def.op):
            return Node(node_def.name, CALLS[0], node_def.attr, function.signature, owner)
        return Node(node_def.name, node_def.op, node_def.attr, self._op_defs(node_def.op), owner)

    def _add_bodies(self, node: Node, op: str) -> None:
        keys = sorted(node.attrs, reverse=True)  # `cond` before `body`, and `then` before `else`.
        values = [node.attrs[key] for key in keys if not key.startswith("_")]
        names = [each.name for value in values for each in (value.func, *value.list.func)]
        for name in [op] if op in self._functions else filter(None, names):
            node.bodies.append(self._call(self._functions[name], node))
        for body in node.bodies:
            for index, argument in enumerate(body.arguments):
                if node.op in LOOPS:
                    argument.inputs = origins((node, index))
                elif node.op in CALLS + BRANCHES:
                    argument.inputs = [node.inputs[index + (node.op in BRANCHES)]]
                else:  # An op that runs a function in its own way may pass it anything.
                    argument.inputs = [(node, 0)]

    def _call(self, function: Any, owner: Node) -> Body:
        if len(list(owner.owners())) > _MAX_DEPTH:
            raise TooComplex(f"functions are nested more than {_MAX_DEPTH} deep")
        arguments = [Node(arg.name, ARGUMENT, owner=owner) for arg in function.signature.input_arg]
        results = [function.ret[arg.name] for arg in function.signature.output_arg]
        names = [each.name for each in function.node_def]
        fed = {each.name: each for each in arguments}
        body = self._body(function.node_def, arguments, fed, results, names, owner)
        body.function = function
        return body


def _name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def _output_index(node: Node, tensor: str) -> int:
    """A graph names an output `node:1`, and a function `node:argument:1`."""
    _, *parts = tensor.split(":")
    index = int(parts[-1]) if parts else 0
    for arg in node.definition.output_arg if len(parts) == 2 and node.definition else ():
        if arg.name == parts[0]:
            break
        if arg.number_attr:
            index += node.attr(arg.number_attr).i
        else:
            index += len(node.attr(arg.type_list_attr).list.type) if arg.type_list_attr else 1
    return index
