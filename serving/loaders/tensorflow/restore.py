"""Puts a SavedModel's graph, variables and tables into a session, and checks that all are there."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from serving.core.tensors import STRING
from serving.loaders.tensorflow import runnable, runtime
from serving.loaders.tensorflow.analysis import effects
from serving.loaders.tensorflow.analysis.program import Body, Node, link
from serving.loaders.tensorflow.graph import Graph, node_name
from serving.protocol import protos

_SETTERS = ("InitializeTable", "LookupTableImport", "Assign")


def restore(session: runtime.Session, path: Path, graph: Graph) -> None:
    probes = protos.GraphDef()
    for name, node in graph.nodes.items():
        # An import would check these hints, which may be outdated. TensorFlow Serving does not.
        node.attr.pop("_output_shapes", None)
        if node.op == "VarHandleOp":
            probes.node.add(name=f"{name}/tenserve_set", op="VarIsInitializedOp", input=[name])
        elif node.op == "HashTableV2":
            probes.node.add(name=f"{name}/tenserve_set", op="LookupTableSizeV2", input=[name])
            read = probes.node.add(
                name=f"{name}/tenserve_read", op="LookupTableExportV2", input=[name]
            )
            read.attr["Tkeys"].type = node.attr["key_dtype"].type
            read.attr["Tvalues"].type = node.attr["value_dtype"].type
    session.extend(graph.meta.graph_def.SerializeToString() + probes.SerializeToString())
    feeds = {tensor: path / "assets" / name for tensor, name in graph.assets().items()}
    if graph.meta.HasField("saver_def") and (path / "variables/variables.index").exists():
        saver = graph.meta.saver_def
        prefix = {saver.filename_tensor_name: path / "variables/variables"}
        _run_op(session, saver.restore_op_name, feeds | prefix)
    if init_op := graph.init_op():
        _run_op(session, init_op, feeds)


def _run_op(session: runtime.Session, op: str, paths: dict[str, Path]) -> None:
    values = [np.array(bytes(path), STRING) for path in paths.values()]
    session.callable(paths, (), [node_name(op)])(values)


def is_repeatable(graph: Graph) -> bool:
    """Whether its init op changes nothing outside its own session."""
    init = link(graph.meta.graph_def, (), filter(None, [graph.init_op()]), runtime.op_def)
    writes = (node.op for node in effects.writes(init))
    return all(op.startswith(_SETTERS) for op in writes)


def find_problems(session: runtime.Session, bodies: Mapping[str, Body]) -> dict[str, str]:
    """The signatures that could never run, each with the reason."""
    needs, devices = runnable.state_to_check(bodies), session.device_types()
    unset = _unset(session, {node.name: node for each in needs.values() for node in each})
    problems = {}
    for name, body in bodies.items():
        if missing := sorted(unset.intersection(node.name for node in needs[name])):
            problems[name] = (
                f"The export lacks the values of {len(missing)} variables or tables that it "
                f"reads, such as {missing[0]}. tf.saved_model.save does that to a Keras 3 model "
                "inside a tf.Module: use model.export(path) or keras.export.ExportArchive."
            )
        elif problem := runnable.missing_kernel(body, devices):
            problems[name] = problem
    return problems


def _unset(session: runtime.Session, nodes: Mapping[str, Node]) -> set[str]:
    found = session.callable((), [f"{name}/tenserve_set:0" for name in nodes])(()) if nodes else ()
    empty = [node for node, is_set in zip(nodes.values(), found, strict=True) if not is_set]
    return {node.name for node in empty if node.op == "VarHandleOp" or not _reads(session, node)}


def _reads(session: runtime.Session, table: Node) -> bool:
    """A table without entries may still have been initialized."""
    try:
        session.callable((), [f"{table.name}/tenserve_read:0"])(())
    except runtime.OpError:
        return False
    return True
