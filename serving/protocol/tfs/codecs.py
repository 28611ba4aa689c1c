"""TensorFlow Serving's inference calls: Predict, Classify, Regress and MultiInference."""

from typing import Any, ClassVar

from serving.core.routes import ModelSpec
from serving.core.tensors import DEFAULT_SIGNATURE, Run, Tensors
from serving.errors import Code, ServingError, invalid
from serving.protocol import json_document, protos
from serving.protocol.codec import Codec, Request, Served
from serving.protocol.tfs import (
    addressing,
    examples,
    grpc_predict,
    outlines,
    predict,
    rest_predict,
    status,
)
from serving.protocol.tfs.examples import CLASSIFY, REGRESS
from serving.protocol.wire import Buffer

PREDICT = "tensorflow/serving/predict"
# Parsing more than this, only to choose between two errors, would hold up other calls.
_MAX_SYNTAX_CHECK = 1 << 20
_FEW_VALUES = 64  # In a reply. For more, cutting one text into rows costs more than it saves.


class _RestRequest(Request, gc=False):
    by_row: bool = False


class ExamplesRequest(Request, gc=False):
    tasks: tuple[str, ...] = ()  # The method name of each run.


class _Rest(Codec):
    protocol = "REST"

    @staticmethod
    def check_syntax(body: Buffer) -> None:
        if len(body) <= _MAX_SYNTAX_CHECK:
            json_document.parse(body)


class _Grpc(Codec):
    protocol = "GRPC"
    find_model = staticmethod(addressing.of_request)


def _checked(served: Served, run: Run) -> Run:
    if served.options.check_method_names:
        named = served.signatures[run[0]].method_name
        if named not in (PREDICT, CLASSIFY, REGRESS):
            raise invalid(f"Predict cannot call a signature of method {named!r}.")
    return run


class RestPredict(_Rest):
    name, operation = "rest/predict", "Predict"

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._decoder = rest_predict.Decoder(served.signatures, served.options.max_tensor_bytes)

    def decode(self, body: Buffer) -> Request:
        run, by_row = self._decoder.decode(body)
        return _RestRequest([_checked(self.served, run)], by_row=by_row)

    def decode_together(self, bodies: list[Any]) -> tuple[Request, list[int]] | None:
        found = self._decoder.decode_together(bodies)
        return found and (_RestRequest([_checked(self.served, found[0])], by_row=True), found[1])

    def encode(self, request: Any, results: list[Tensors]) -> bytes:
        return rest_predict.encode(results[0], request.by_row)

    def encode_apart(self, request: Request, outputs: Tensors, sizes: list[int]) -> list[bytes]:
        if sum(each.size for each in outputs.values()) > _FEW_VALUES * len(sizes):
            return super().encode_apart(request, outputs, sizes)
        return rest_predict.encode_apart(outputs, sizes)


class GrpcPredict(_Grpc):
    name, operation = "grpc/predict", "Predict"

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._decoder = grpc_predict.Decoder(served.signatures, served.options.max_tensor_bytes)
        self._specs = {
            key: protos.PredictResponse(model_spec=model_spec(served, key)).SerializeToString()
            for key in served.signatures
        }

    def decode(self, body: Buffer) -> Request:
        return Request([_checked(self.served, self._decoder.decode(body))])

    def decode_together(self, bodies: list[Any]) -> tuple[Request, list[int]] | None:
        if not (run := self._decoder.decode_alike(bodies)):
            return None
        rows = len(next(iter(run[1].values()))) // len(bodies)
        return Request([_checked(self.served, run)]), [rows] * len(bodies)

    def encode_apart(self, request: Request, outputs: Tensors, sizes: list[int]) -> list[bytes]:
        spec, as_content = self._specs[request.runs[0][0]], self.served.options.tensor_content
        bodies = grpc_predict.encode_alike(outputs, sizes, spec, as_content)
        return bodies or super().encode_apart(request, outputs, sizes)

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        spec = self._specs[request.runs[0][0]]
        return grpc_predict.encode(results[0], spec, self.served.options.tensor_content)


def model_spec(served: Served, signature: str) -> dict[str, Any]:
    return status.model_spec(served.name, served.version, signature)


def _check_tasks(served: Served, tasks: dict[str, str]) -> None:
    for name, task in tasks.items():
        signature = predict.find_signature(served.signatures, name, Code.INVALID_ARGUMENT)
        if task not in (CLASSIFY, REGRESS):
            raise ServingError(Code.UNIMPLEMENTED, f"Unsupported method_name: {task[:200]!r}.")
        if served.options.check_method_names and signature.method_name != task:
            raise invalid(f"The signature's method is {signature.method_name!r}, not {task}.")
        examples.check_signature(signature, task)


def _of_examples(
    served: Served, tasks: dict[str, str], given: list[bytes], context: bytes
) -> Request:
    tensor = examples.as_tensor(given, context, served.options.max_tensor_bytes)
    runs = [(name, {"inputs": tensor}, served.signatures[name].output_names) for name in tasks]
    return ExamplesRequest(runs, len(tensor), tasks=tuple(tasks.values()))


class _RestExamples(_Rest):
    task: ClassVar[str]

    def decode(self, body: Buffer) -> Request:
        document = json_document.parse(body, self.served.options.max_tensor_bytes)
        tasks = {rest_predict.signature_name(document): self.task}
        _check_tasks(self.served, tasks)
        return _of_examples(self.served, tasks, *examples.decode_rest(document))

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        return examples.encode_rest(self.task, results[0], request.examples)


class RestClassify(_RestExamples):
    name, operation, task = "rest/classify", "Classify", CLASSIFY


class RestRegress(_RestExamples):
    name, operation, task = "rest/regress", "Regress", REGRESS


class _GrpcExamples(_Grpc):
    task: ClassVar[str]
    response: ClassVar[Any]

    def decode(self, body: Buffer) -> Request:
        message = protos.parse(outlines.ExamplesRequest, body)
        spec = protos.parse(protos.ModelSpec, b"".join(message.model_spec))
        tasks = {spec.signature_name or DEFAULT_SIGNATURE: self.task}
        _check_tasks(self.served, tasks)
        return _of_examples(self.served, tasks, *examples.decode_grpc(message.input))

    def encode(self, request: Request, results: list[Tensors]) -> bytes:
        reply = self.response(model_spec=model_spec(self.served, request.runs[0][0]))
        examples.fill_result(self.task, results[0], request.examples, reply.result)
        return bytes(reply.SerializeToString())


class GrpcClassify(_GrpcExamples):
    name, operation, task = "grpc/classify", "Classify", CLASSIFY
    response = protos.ClassificationResponse


class GrpcRegress(_GrpcExamples):
    name, operation, task = "grpc/regress", "Regress", REGRESS
    response = protos.RegressionResponse


class GrpcMultiInference(_Grpc):
    name, operation = "grpc/multi_inference", "MultiInference"

    @staticmethod
    def find_model(body: Buffer) -> ModelSpec:
        return addressing.of_tasks(body)

    def decode(self, body: Buffer) -> Request:
        message = protos.parse(protos.MultiInferenceRequest, body)
        tasks = {
            t.model_spec.signature_name or DEFAULT_SIGNATURE: t.method_name for t in message.tasks
        }
        if len(tasks) != len(message.tasks) or not tasks:
            raise invalid("The tasks of a MultiInference must have distinct signatures.")
        _check_tasks(self.served, tasks)
        given = protos.parse(outlines.ExamplesRequest, body).input
        return _of_examples(self.served, tasks, *examples.decode_grpc(given))

    def encode(self, request: Any, results: list[Tensors]) -> bytes:
        reply = protos.MultiInferenceResponse()
        for (name, _, _), task, outputs in zip(request.runs, request.tasks, results, strict=True):
            entry = reply.results.add(model_spec=model_spec(self.served, name))
            result = entry.regression_result if task == REGRESS else entry.classification_result
            examples.fill_result(task, outputs, request.examples, result)
        return bytes(reply.SerializeToString())


REST: tuple[type[Codec], ...] = RestPredict, RestClassify, RestRegress
GRPC: tuple[type[Codec], ...] = GrpcPredict, GrpcClassify, GrpcRegress, GrpcMultiInference
ALL = REST + GRPC
