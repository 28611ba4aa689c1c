"""Why a signature could never run here, whatever its inputs."""

import re
from collections.abc import Iterator, Mapping

from serving.core.tensors import STRING, Independence, Signature
from serving.errors import Code, ServingError
from serving.loaders.tensorflow import runtime
from serving.loaders.tensorflow.analysis import dense
from serving.loaders.tensorflow.analysis.effects import variable_name, writes
from serving.loaders.tensorflow.analysis.program import (
    ARGUMENT,
    BRANCHES,
    Body,
    Node,
    closure,
    condition,
    operands,
    producers,
)

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "LookupTableFindV2")
_PROBES = ("VarHandleOp", "HashTableV2")
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_NO_KERNEL = re.compile(r"No OpKernel was registered|No registered '\w+' OpKernel")
_FAILED_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
# Whether these fail depends on their operands' shapes, and not on their values.
_BLIND_TO_VALUES = {*dense.PRODUCTS, *dense.POOLS, *dense.BATCH_NORMS, "BiasAdd", "Cast"}


def _always_run(body: Body) -> Iterator[Node]:
    """Less those in branches, in compiled functions, and in functions that have a stand-in."""
    needed = {node for node, _ in closure(body.results, operands)}
    for node in body.walk():
        if node in needed and not any(map(_may_be_skipped, node.owners())):
            yield node


def _may_be_skipped(owner: Node) -> bool:
    marks = [*owner.attrs, *[key for body in owner.bodies for key in body.function.attr]]
    return owner.op in BRANCHES or not {"_XlaMustCompile", "api_implements"}.isdisjoint(marks)


def missing_kernel(body: Body, devices: set[str]) -> str:
    ops = {node.op for node in body.walk()}
    if found := ops.intersection(_PYTHON_OPS):
        return (
            f"{min(found)} calls a Python function, which an export cannot hold. Write it with "
            "TensorFlow's ops, in place of tf.py_function or tf.numpy_function."
        )
    lacking = {op for op in ops - {ARGUMENT} if not runtime.kernel_devices(op) & devices}
    for node in _always_run(body) if lacking else ():
        if node.op in lacking and not node.bodies:
            cure = " Export the model with no GPU visible, or serve it on one."
            problem = f"{node.op} has no kernel for {' or '.join(sorted(devices))}."
            return problem + cure * ("GPU" not in devices)
    return ""


def state_to_check(bodies: Mapping[str, Body]) -> dict[str, list[Node]]:
    """For each signature, the variables and tables that it needs and that no call could set."""
    targets = [ref for body in bodies.values() for node in writes(body) for ref in node.inputs]
    written = {variable_name(each) for ref in targets for each in producers(ref)}
    return {
        name: [
            source
            for source in {s for n in _always_run(body) if n.op in _READS for s in _handles(n)}
            if source.op in _PROBES and not source.owner and variable_name(source) not in written
        ]
        for name, body in bodies.items()
    }


def _handles(node: Node) -> set[Node]:
    return producers(node.inputs[0])


def could_inputs_cause(error: ServingError, signature: Signature, body: Body | None) -> bool:
    """Whether other inputs than the made-up ones might have passed."""
    shapes = [spec.shape for spec in signature.inputs.values()]
    if _NO_KERNEL.search(error.message):
        return False
    if error.code is Code.UNIMPLEMENTED:
        return None in shapes
    if error.code in (Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED):
        return True
    named = _FAILED_NODE.search(error.message)
    nodes = body.walk() if body and named else ()
    failed = [n for n in nodes if named and f"/{named[1]}".endswith(f"/{n.name}")]
    if not failed:
        return error.code in (Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE)
    shapes_are_given = (
        signature.rows.verdict is Independence.PROVEN
        and all(shape and -1 not in shape[1:] for shape in shapes)
        and all(spec.dtype != STRING for spec in signature.inputs.values())
    )
    return any(
        _depends_on_inputs(node) and not (shapes_are_given and node.op in _BLIND_TO_VALUES)
        for node in failed
    )


def _depends_on_inputs(node: Node) -> bool:
    guards = [ref for owner in node.owners() for ref in condition(owner)]
    behind = closure([(node, 0), *guards], operands)
    return any(each.op == ARGUMENT and not each.owner for each, _ in behind)
