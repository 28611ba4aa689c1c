"""What the analysis finds in each signature of a SavedModel."""

from dataclasses import dataclass, replace
from typing import Any

from serving.core.tensors import Independence, Rows, Signature
from serving.loaders.tensorflow.analysis import loops
from serving.loaders.tensorflow.analysis.effects import find_effects
from serving.loaders.tensorflow.analysis.program import Body, OpDefs, TooComplex, link
from serving.loaders.tensorflow.analysis.rows.op import RULES
from serving.loaders.tensorflow.analysis.rows.verdict import follow_rows
from serving.loaders.tensorflow.graph import Graph
from serving.protocol import protos

_READS_BYTES = (
    "DecodeJpeg",
    "DecodeAndCrop",
    "DecodePng",
    "DecodeImage",
    "DecodeRaw",
    "DecodeWav",
    "Parse",
)


@dataclass(frozen=True)
class Facts:
    signatures: dict[str, Signature]
    bodies: dict[str, Body]  # Empty if the graph could not be analysed.


def _link_all(graph: Graph, op_defs: OpDefs) -> dict[str, Body]:
    return {
        name: link(
            graph.meta.graph_def,
            graph.feeds[name].values(),
            graph.fetches[name].values(),
            op_defs,
        )
        for name in graph.signatures
    }


def is_surely_stateless(graph: Graph) -> bool:
    """Without TensorFlow, from what the export says of its ops. That leaves some out."""
    listed = {op.name: op for op in graph.meta.meta_info_def.stripped_op_list.op}

    def op_def(name: str) -> Any:
        is_known = name in RULES or name.startswith("Stateless")
        return listed.get(name) or (protos.OpDef(name=name) if is_known else None)

    try:
        return not find_effects(_link_all(graph, op_def))
    except TooComplex:
        return False


def analyse(graph: Graph, op_defs: OpDefs) -> Facts:
    plain = {name: graph.signature(name, op_defs) for name in graph.signatures}
    try:
        bodies = _link_all(graph, op_defs)
    except TooComplex as error:
        worst: dict[str, Any] = {"writes_state": True, "effect": str(error), "open_ended": True}
        return Facts({name: replace(each, **worst) for name, each in plain.items()}, {})
    effects, signatures = find_effects(bodies), {}
    for name, body in bodies.items():
        effect = effects[name].op if name in effects else ""
        signatures[name] = replace(
            plain[name],
            writes_state=bool(effect),
            effect=effect,
            rows=(
                Rows(Independence.UNKNOWN, f"{effect} has an effect")
                if effect
                else follow_rows(body, plain[name].inputs)
            ),
            open_ended=loops.is_open_ended(body),
            takes_bytes=any(node.op.startswith(_READS_BYTES) for node in body.walk()),
        )
    return Facts(signatures, bodies)
