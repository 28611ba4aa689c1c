"""Any inference call as the model runs that it needs, and those runs' outputs as its reply."""

from collections.abc import Mapping
from typing import Any

import msgspec

from serving.errors import Code, ServingError, invalid
from serving.loaders.base import LoadOptions
from serving.protocol import (
    examples,
    grpc_predict,
    json_document,
    predict,
    protos,
    rest_predict,
    status,
    tensor_proto,
    wire,
)
from serving.protocol.examples import CLASSIFY, REGRESS
from serving.protocol.messages import Method
from serving.protocol.predict import Run
from serving.protocol.signature import DEFAULT_SIGNATURE, Signature, Tensors

PREDICT = "tensorflow/serving/predict"
_REST_PREDICT, _GRPC_PREDICT = int(Method.REST_PREDICT), int(Method.PREDICT)
_TASKS = {
    **dict.fromkeys((Method.REST_CLASSIFY, Method.CLASSIFY), CLASSIFY),
    **dict.fromkeys((Method.REST_REGRESS, Method.REGRESS), REGRESS),
}
_REQUESTS = {
    Method.CLASSIFY: protos.ClassificationRequest,
    Method.REGRESS: protos.RegressionRequest,
    Method.MULTI_INFERENCE: protos.MultiInferenceRequest,
}
_LOG_FIELDS = {
    **dict.fromkeys((Method.REST_CLASSIFY, Method.CLASSIFY), "classify_log"),
    **dict.fromkeys((Method.REST_REGRESS, Method.REGRESS), "regress_log"),
    **dict.fromkeys((Method.REST_PREDICT, Method.PREDICT), "predict_log"),
    Method.MULTI_INFERENCE: "multi_inference_log",
}
LOGGED_METHODS = {field: method for method, field in _LOG_FIELDS.items() if method >= _GRPC_PREDICT}


class Request(msgspec.Struct, gc=False):
    method: int
    runs: list[Run]  # More than one only in a MultiInference.
    by_row: bool = False
    tasks: tuple[str, ...] = ()
    examples: int = 0


class Codec:
    """Reads requests and writes replies for one version of one model."""

    def __init__(
        self, name: str, version: int, signatures: Mapping[str, Signature], options: LoadOptions
    ) -> None:
        self._signatures, self._options = signatures, options
        self._grpc = grpc_predict.Decoder(signatures, options.max_tensor_bytes)
        self._specs = {key: status.model_spec(name, version, key) for key in signatures}
        self._predict_specs = {
            key: protos.PredictResponse(model_spec=spec).SerializeToString()
            for key, spec in self._specs.items()
        }

    def decode(self, method: int, body: wire.Buffer) -> Request:
        if method == _REST_PREDICT:
            run, by_row = rest_predict.decode(body, self._signatures)
        elif method == _GRPC_PREDICT:
            run, by_row = self._grpc.decode(body), False
        else:
            return self._decode_examples(Method(method), body)
        if self._options.check_method_names:
            named = self._signatures[run[0]].method_name
            if named not in (PREDICT, CLASSIFY, REGRESS):
                raise invalid(f"Predict cannot call a signature of method {named!r}.")
        return Request(method, [run], by_row)

    def _decode_examples(self, method: Method, body: wire.Buffer) -> Request:
        if method in _REQUESTS:
            message = protos.parse(_REQUESTS[method], body)
            if method is Method.MULTI_INFERENCE:
                named = [(task.model_spec, task.method_name) for task in message.tasks]
            else:
                named = [(message.model_spec, _TASKS[method])]
            tasks = {spec.signature_name or DEFAULT_SIGNATURE: task for spec, task in named}
            if len(tasks) != len(named) or not tasks:
                raise invalid("The tasks of a MultiInference must have distinct signatures.")
            self._check_tasks(tasks)
            serialized = examples.decode_grpc(message.input)
        else:
            document = json_document.parse(body)
            tasks = {rest_predict.signature_name(document): _TASKS[method]}
            self._check_tasks(tasks)
            serialized = examples.decode_rest(document)
        tensor = examples.as_tensor(*serialized, self._options.max_tensor_bytes)
        runs = [(name, {"inputs": tensor}, self._signatures[name].output_names) for name in tasks]
        return Request(method, runs, tasks=tuple(tasks.values()), examples=len(tensor))

    def _check_tasks(self, tasks: dict[str, str]) -> None:
        for name, task in tasks.items():
            signature = predict.find_signature(self._signatures, name, Code.INVALID_ARGUMENT)
            if task not in (CLASSIFY, REGRESS):
                raise ServingError(Code.UNIMPLEMENTED, f"Unsupported method_name: {task[:200]!r}.")
            if self._options.check_method_names and signature.method_name != task:
                raise invalid(f"The signature's method is {signature.method_name!r}, not {task}.")
            examples.check_signature(signature, task)

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        method = request.method
        if method == _REST_PREDICT:
            return rest_predict.encode(results[0], request.by_row)
        if method < _GRPC_PREDICT:
            return examples.encode_rest(request.tasks[0], results[0], request.examples)
        return self._encode_grpc(request, results)

    def _encode_grpc(self, request: Request, results: list[Tensors]) -> bytes:
        if not request.tasks:
            spec = self._predict_specs[request.runs[0][0]]
            return grpc_predict.encode(results[0], spec, self._options.tensor_content)
        multi = protos.MultiInferenceResponse()
        for (name, _, _), task, outputs in zip(request.runs, request.tasks, results, strict=True):
            if request.method != Method.MULTI_INFERENCE:
                kind = (
                    protos.RegressionResponse if task == REGRESS else protos.ClassificationResponse
                )
                reply = kind(model_spec=self._specs[name])
                examples.fill_result(task, outputs, request.examples, reply.result)
                return bytes(reply.SerializeToString())
            entry = multi.results.add(model_spec=self._specs[name])
            result = entry.regression_result if task == REGRESS else entry.classification_result
            examples.fill_result(task, outputs, request.examples, result)
        return bytes(multi.SerializeToString())

    def prediction_log(self, request: Request, results: list[Tensors] | None) -> Any:
        """The call in its gRPC form, whichever protocol it came by."""
        log = protos.PredictionLog()
        entry = getattr(log, _LOG_FIELDS[Method(request.method)])
        name, inputs, outputs = request.runs[0]
        log.log_metadata.model_spec.CopyFrom(
            protos.PredictRequest(model_spec=self._specs[name]).model_spec
        )
        log.log_metadata.saved_model_tags.extend(self._options.tags)
        if request.method == Method.MULTI_INFERENCE:
            for run, task in zip(request.runs, request.tasks, strict=True):
                entry.request.tasks.add(model_spec=self._specs[run[0]], method_name=task)
        else:
            entry.request.model_spec.CopyFrom(log.log_metadata.model_spec)
        if request.tasks:
            for example in inputs["inputs"]:
                entry.request.input.example_list.examples.add().MergeFromString(example)
        else:
            for key, tensor in inputs.items():
                entry.request.inputs[key].MergeFromString(tensor_proto.encode(tensor))
            if outputs != self._signatures[name].output_names:
                entry.request.output_filter.extend(outputs)
        if results is not None:
            entry.response.MergeFromString(self._encode_grpc(request, results))
        return log
