"""Whether a run changes anything that outlasts it."""

from collections.abc import Iterator, Mapping

from serving.loaders.tensorflow.analysis.program import (
    BRANCHES,
    CALLS,
    LOOPS,
    Body,
    Node,
    Ref,
    closure,
    condition,
    operands,
    producers,
)


def _names(text: str, *suffixes: str) -> frozenset[str]:
    return frozenset(name + suffix for name in text.split() for suffix in ("", *suffixes))


# These give the same result whenever they get the same inputs, while nothing writes.
READERS = _names(
    """VarHandleOp Variable ReadVariableOp ResourceGather ResourceGatherNd VariableShape
    VarIsInitializedOp IsVariableInitialized RefIdentity RefSwitch RefEnter
    HashTable MutableHashTable MutableHashTableOfTensors MutableDenseHashTable
    LookupTableFind LookupTableSize LookupTableExport Assert CheckNumerics
    SentencepieceOp SentencepieceTokenizeOp SentencepieceTokenizeWithOffsetsOp
    SentencepieceDetokenizeOp SentencepieceVocabSizeOp SentencepieceIdToStringOp
    SentencepieceStringToIdOp WordpieceTokenizeWithOffsets
    SimpleMLCreateModelResource SimpleMLInferenceOpWithHandle SimpleMLInferenceOp
    SimpleMLInferenceLeafIndexOpWithHandle
    Scann>ScannCreateSearcher Scann>ScannSearch Scann>ScannSearchBatched""",
    "V2",
)
# These give another result each time, and leave nothing that a caller could rely on.
DRAWS = _names(
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomShuffle
    ParameterizedTruncatedNormal RandomGamma RandomPoisson Multinomial SampleDistortedBoundingBox
    UniformCandidateSampler LogUniformCandidateSampler FixedUnigramCandidateSampler
    AllCandidateSampler Timestamp ReadFile MatchingFiles""",
    "V2",
)
# Their state ends with the run.
_SCRATCH = _names(
    """TensorArray TensorArrayRead TensorArrayWrite TensorArrayGather TensorArrayScatter
    TensorArraySize TensorArrayConcat TensorArraySplit TensorArrayClose CudnnRNN Empty""",
    "V2",
    "V3",
)
# A dataset that is not listed may write, as a cache does, without being registered as stateful.
_DATASETS = _names(
    """TensorDataset TensorSliceDataset RangeDataset MapDataset ParallelMapDataset BatchDataset
    PaddedBatchDataset FilterDataset FlatMapDataset ZipDataset TakeDataset SkipDataset SleepDataset
    OptionsDataset PrefetchDataset ReduceDataset DatasetToSingleElement""",
    "V2",
)
_HARMLESS = READERS | DRAWS | _SCRATCH | _DATASETS | {*CALLS, *LOOPS, *BRANCHES}
ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


def find_effects(signatures: Mapping[str, Body]) -> dict[str, Node]:
    """For each signature that has an effect, an op that has one.

    A write to a variable does not count if no output, check or other effect of any signature can
    depend on that variable.
    """
    found = {name: list(writes(body)) for name, body in signatures.items()}
    if not any(found.values()):
        return {}
    nodes = [node for body in signatures.values() for node in body.walk()]
    # In TensorFlow 1's control flow, a control edge decides whether a tensor exists.
    step = _operands_and_controls if any(node.op == "Switch" for node in nodes) else operands
    roots = [ref for body in signatures.values() for ref in body.results]
    roots += [ref for node in nodes if node.op in _CHECKS for ref in _causes(node)]
    unseen = {node for each in found.values() for node in each}
    while True:
        read = {variable_name(n) for n, _ in closure(roots, step) if n.op == "VarHandleOp"}
        seen = {node for node in unseen if not _assigns_only_outside(node, read)}
        if not seen:
            break
        unseen -= seen
        roots += [ref for node in seen for ref in _causes(node)]
    counted = {name: [n for n in each if n not in unseen] for name, each in found.items()}
    return {name: each[0] for name, each in counted.items() if each}


def variable_name(node: Node) -> bytes:
    """Handles with one name are one variable."""
    shared = node.attrs["shared_name"].s if "shared_name" in node.attrs else b""
    return shared or node.name.encode()


def writes(body: Body) -> Iterator[Node]:
    """The nodes that may change something, whether or not that can be seen."""
    for node in body.nodes:
        if _may_write(node, body):
            yield node
        for inner in node.bodies:
            yield from writes(inner)


def _may_write(node: Node, body: Body) -> bool:
    if node.op in _HARMLESS:
        return False
    if "Dataset" in node.op:
        return True
    if definition := node.definition:
        return bool(definition.is_stateful or any(arg.is_ref for arg in definition.input_arg))
    # A function is marked as stateful if any of its ops was registered so.
    return not body.function or bool(body.function.signature.is_stateful)


def _assigns_only_outside(node: Node, read: set[bytes]) -> bool:
    return node.op in ASSIGNS and all(
        each.op == "VarHandleOp" and variable_name(each) not in read
        for each in producers(node.inputs[0])
    )


def _causes(node: Node) -> list[Ref]:
    """What decides whether a node runs, and on what."""
    guards = [ref for owner in node.owners() for ref in condition(owner)]
    return operands((node, 0)) + guards + [(node, 0)]


def _operands_and_controls(ref: Ref) -> list[Ref]:
    return operands(ref) + [(node, 0) for node in ref[0].controls if not node.bodies]
