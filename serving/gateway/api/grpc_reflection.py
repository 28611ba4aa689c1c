"""gRPC's reflection service, by which tools such as grpcurl learn the others."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from serving.errors import Code
from serving.gateway.api import open_grpc
from serving.gateway.api.context import Context
from serving.gateway.net.http2 import Stream
from serving.protocol import protos
from serving.protocol.open_inference import messages

SERVICES = (
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "grpc.health.v1.Health",
    messages.SERVICE,
)
# By file and service, each method and the start of its messages' names. They are written out here
# because their own modules cannot be imported from tensorflow-serving-api before 2.21.
_METHODS = {
    ("prediction_service", "PredictionService"): {
        "Classify": "Classification",
        "Regress": "Regression",
        "Predict": "Predict",
        "MultiInference": "MultiInference",
        "GetModelMetadata": "GetModelMetadata",
    },
    ("model_service", "ModelService"): {
        "GetModelStatus": "GetModelStatus",
        "HandleReloadConfigRequest": "ReloadConfig",
    },
}


def _with_imports(files: list[Any]) -> list[Any]:
    """Each file comes after those that it imports."""
    found: list[Any] = []
    for file in files:
        found += [each for each in (*_with_imports(file.dependencies), file) if each not in found]
    return found


def _open_inference() -> Any:
    file = descriptor_pb2.FileDescriptorProto()
    file.CopyFrom(messages.SCHEMA.file)
    methods = file.service.add(name=messages.SERVICE.rpartition(".")[2]).method
    for name in (*open_grpc.ANSWERS, "ModelInfer", "ModelStreamInfer"):
        request = f".inference.{name.replace('Stream', '')}Request"
        method = methods.add(
            name=name, input_type=request, output_type=f".inference.{name}Response"
        )
        method.client_streaming = method.server_streaming = "Stream" in name
    return file


@cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
    for (file_name, service_name), methods in _METHODS.items():
        file = descriptor_pb2.FileDescriptorProto(package="tensorflow.serving", syntax="proto3")
        file.name, service = (
            f"tensorflow_serving/apis/{file_name}.proto",
            file.service.add(name=service_name),
        )
        for name, stem in methods.items():
            stem = f".{file.package}.{stem}"
            service.method.add(
                name=name, input_type=f"{stem}Request", output_type=f"{stem}Response"
            )
            needed = protos.POOL.FindFileContainingSymbol(f"{stem[1:]}Request")
            file.dependency.append(needed.name)
            for each in _with_imports([needed]):
                pool.AddSerializedFile(each.serialized_pb)
        pool.AddSerializedFile(file.SerializeToString())
    pool.AddSerializedFile(_open_inference().SerializeToString())
    return pool


async def reflect(
    context: Context, stream: Stream, message: memoryview
) -> AsyncGenerator[bytes, None]:
    request = protos.parse(reflection_pb2.ServerReflectionRequest, message)
    missing = {"error_code": Code.NOT_FOUND, "error_message": "not found"}
    reply = reflection_pb2.ServerReflectionResponse(
        original_request=request, error_response=missing
    )
    with suppress(KeyError):
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in SERVICES:
                    reply.list_services_response.service.add(name=name)
            case "file_by_filename":
                _describe(reply, _pool().FindFileByName(request.file_by_filename))
            case "file_containing_symbol":
                symbol = request.file_containing_symbol
                service = symbol.rpartition(".")[0]  # A pool does not find a method by its name.
                _describe(
                    reply,
                    _pool().FindFileContainingSymbol(service if service in SERVICES else symbol),
                )
    yield reply.SerializeToString()


def _describe(reply: Any, file: Any) -> None:
    files = reversed(_with_imports([file]))
    reply.file_descriptor_response.file_descriptor_proto.extend(f.serialized_pb for f in files)
