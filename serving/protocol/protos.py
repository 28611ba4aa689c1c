"""TensorFlow Serving's protobuf messages, without TensorFlow's runtime."""

from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from serving.errors import invalid
from serving.protocol.bare_tensorflow import bare_tensorflow

POOL = descriptor_pool.Default()
with bare_tensorflow():
    for _module in (
        "tensorflow_serving.apis.get_model_metadata_pb2",
        "tensorflow_serving.apis.prediction_log_pb2",
        "tensorflow_serving.apis.get_model_status_pb2",
        "tensorflow_serving.apis.model_management_pb2",
        "tensorflow.core.protobuf.config_pb2",
        "tensorflow.core.protobuf.saved_model_pb2",
        "tensorflow.core.protobuf.tensor_bundle_pb2",
    ):
        import_module(_module)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"tensorflow.{name}"))


ClassificationRequest = _message("serving.ClassificationRequest")
ClassificationResponse = _message("serving.ClassificationResponse")
GetModelMetadataRequest = _message("serving.GetModelMetadataRequest")
GetModelMetadataResponse = _message("serving.GetModelMetadataResponse")
GetModelStatusRequest = _message("serving.GetModelStatusRequest")
GetModelStatusResponse = _message("serving.GetModelStatusResponse")
ModelServerConfig = _message("serving.ModelServerConfig")
ModelSpec = _message("serving.ModelSpec")
MultiInferenceRequest = _message("serving.MultiInferenceRequest")
MultiInferenceResponse = _message("serving.MultiInferenceResponse")
PredictionLog = _message("serving.PredictionLog")
PredictRequest = _message("serving.PredictRequest")
PredictResponse = _message("serving.PredictResponse")
RegressionRequest = _message("serving.RegressionRequest")
RegressionResponse = _message("serving.RegressionResponse")
ReloadConfigRequest = _message("serving.ReloadConfigRequest")
ReloadConfigResponse = _message("serving.ReloadConfigResponse")
SignatureDefMap = _message("serving.SignatureDefMap")
AssetFileDef = _message("AssetFileDef")
BundleEntry = _message("BundleEntryProto")
BundleHeader = _message("BundleHeaderProto")
ConfigProto = _message("ConfigProto")
GraphDef = _message("GraphDef")
OpDef = _message("OpDef")
SavedModel = _message("SavedModel")
SignatureDef = _message("SignatureDef")
TensorProto = _message("TensorProto")
DATA_TYPE = POOL.FindEnumTypeByName("tensorflow.DataType")


def parse(message_type: Any, data: bytes | memoryview) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise invalid(f"The message is not a valid {message_type.DESCRIPTOR.name}.") from error
