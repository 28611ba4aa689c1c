"""PredictionLogs, which request logs and warmup files hold."""

from typing import Any

from serving.core.tensors import Tensors
from serving.errors import Code, ServingError
from serving.protocol import protos, tensor_proto
from serving.protocol.codec import Codec
from serving.protocol.tfs import codecs

MAX_RECORDS = 1000  # In a warmup file.
# The field of a PredictionLog for each operation, and the codec of what that field holds.
_FIELDS = {each.operation: (f"{each.name.partition('/')[2]}_log", each) for each in codecs.GRPC}


def write(codec: Codec, request: Any, results: list[Tensors] | None) -> Any:
    """The call in its gRPC form, whichever protocol it came by."""
    served, (field, grpc_codec) = codec.served, _FIELDS[codec.operation]
    name, inputs, outputs = request.runs[0]
    metadata = {
        "model_spec": codecs.model_spec(served, name),
        "saved_model_tags": served.options.tags,
    }
    log = protos.PredictionLog(log_metadata=metadata)
    entry = getattr(log, field)
    if grpc_codec is codecs.GrpcMultiInference:
        for run, task in zip(request.runs, request.tasks, strict=True):
            entry.request.tasks.add(model_spec=codecs.model_spec(served, run[0]), method_name=task)
    else:
        entry.request.model_spec.CopyFrom(log.log_metadata.model_spec)
    if grpc_codec is codecs.GrpcPredict:
        for key, tensor in inputs.items():
            entry.request.inputs[key].MergeFromString(tensor_proto.encode(tensor))
        if outputs != served.signatures[name].output_names:
            entry.request.output_filter.extend(outputs)
    else:
        for example in inputs["inputs"]:
            entry.request.input.example_list.examples.add().MergeFromString(example)
    if results is not None:
        entry.response.MergeFromString(grpc_codec(served).encode(request, results))
    return log


def read(record: bytes) -> tuple[str, bytes] | None:
    """The name of the codec for a log's request, and that request. None if the log is empty."""
    log = protos.parse(protos.PredictionLog, record)
    if not (kind := log.WhichOneof("log_type")):
        return None
    for field, codec in _FIELDS.values():
        if field == kind:
            return codec.name, getattr(log, kind).request.SerializeToString()
    raise ServingError(Code.UNIMPLEMENTED, f"A {kind} cannot be used for warmup.")
