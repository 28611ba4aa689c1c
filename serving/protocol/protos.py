"""TensorFlow Serving's protobuf messages, without importing TensorFlow.

The generated modules import all of TensorFlow, so their descriptors are read from the installed
files into a private pool. Messages from this pool do not pickle.
"""

import ast
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from serving.errors import invalid

POOL = descriptor_pool.DescriptorPool()
FILES: dict[str, descriptor_pb2.FileDescriptorProto] = {}


def _generated_module(name: str) -> Path:
    module = name.removesuffix(".proto") + "_pb2.py"
    top = name.partition("/")[0]
    if top in ("xla", "tsl"):
        return _generated_module(f"tensorflow/{'compiler/' if top == 'xla' else ''}{name}")
    spec = find_spec(top)
    assert spec and spec.submodule_search_locations, f"{top} is not installed"
    paths = (Path(folder).parent / module for folder in spec.submodule_search_locations)
    return next(path for path in paths if path.exists())


def _add(name: str) -> None:
    if name in FILES:
        return
    source = _generated_module(name).read_text()
    literal = re.findall(r"AddSerializedFile\((b'.*')\)", source)[0]
    FILES[name] = descriptor_pb2.FileDescriptorProto.FromString(ast.literal_eval(literal))
    for dependency in FILES[name].dependency:
        _add(dependency)
    POOL.Add(FILES[name])


def _message(file: str, name: str) -> Any:
    _add(f"{file}.proto")
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def _api(file: str, name: str) -> Any:
    return _message(f"tensorflow_serving/apis/{file}", f"tensorflow.serving.{name}")


_add("tensorflow_serving/apis/prediction_service.proto")
_add("tensorflow_serving/apis/model_service.proto")
ClassificationRequest = _api("classification", "ClassificationRequest")
ClassificationResponse = _api("classification", "ClassificationResponse")
GetModelMetadataRequest = _api("get_model_metadata", "GetModelMetadataRequest")
GetModelMetadataResponse = _api("get_model_metadata", "GetModelMetadataResponse")
GetModelStatusRequest = _api("get_model_status", "GetModelStatusRequest")
GetModelStatusResponse = _api("get_model_status", "GetModelStatusResponse")
ModelServerConfig = _api("model_management", "ModelServerConfig")
ModelSpec = _api("model", "ModelSpec")
MultiInferenceRequest = _api("inference", "MultiInferenceRequest")
MultiInferenceResponse = _api("inference", "MultiInferenceResponse")
PredictionLog = _api("prediction_log", "PredictionLog")
PredictRequest = _api("predict", "PredictRequest")
PredictResponse = _api("predict", "PredictResponse")
RegressionRequest = _api("regression", "RegressionRequest")
RegressionResponse = _api("regression", "RegressionResponse")
ReloadConfigRequest = _api("model_management", "ReloadConfigRequest")
ReloadConfigResponse = _api("model_management", "ReloadConfigResponse")
SignatureDefMap = _api("get_model_metadata", "SignatureDefMap")
AssetFileDef = _message("tensorflow/core/protobuf/meta_graph", "tensorflow.AssetFileDef")
BundleEntry = _message("tensorflow/core/protobuf/tensor_bundle", "tensorflow.BundleEntryProto")
BundleHeader = _message("tensorflow/core/protobuf/tensor_bundle", "tensorflow.BundleHeaderProto")
ConfigProto = _message("tensorflow/core/protobuf/config", "tensorflow.ConfigProto")
GraphDef = _message("tensorflow/core/framework/graph", "tensorflow.GraphDef")
OpDef = _message("tensorflow/core/framework/op_def", "tensorflow.OpDef")
SavedModel = _message("tensorflow/core/protobuf/saved_model", "tensorflow.SavedModel")
TensorProto = _message("tensorflow/core/framework/tensor", "tensorflow.TensorProto")
# Reads a request's model_spec, which is field 1 in all but MultiInference, as bytes.
_first = {"name": "parts", "number": 1, "label": "LABEL_REPEATED", "type": "TYPE_BYTES"}
_file: Any = {"name": "first_field", "message_type": [{"name": "Request", "field": [_first]}]}
POOL.Add(descriptor_pb2.FileDescriptorProto(**_file))
FirstField = message_factory.GetMessageClass(POOL.FindMessageTypeByName("Request"))
DATA_TYPE = POOL.FindEnumTypeByName("tensorflow.DataType")


def parse(message_type: Any, data: bytes | memoryview) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise invalid(f"The message is not a valid {message_type.DESCRIPTOR.name}.") from error
