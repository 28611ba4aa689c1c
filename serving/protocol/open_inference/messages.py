"""The protocol's gRPC messages."""

from serving.protocol.schemas import Schema

_NAMED = "1 name string, 2 version string"
_TENSOR = "1 name string, 2 datatype string, 3 shape int64[]"
_INFER = "1 model_name string, 2 model_version string, 3 id string, 4 parameters {InferParameter}"
SCHEMA = Schema(
    "inference",
    {
        "ServerLiveRequest": "",
        "ServerLiveResponse": "1 live bool",
        "ServerReadyRequest": "",
        "ServerReadyResponse": "1 ready bool",
        "ServerMetadataRequest": "",
        "ServerMetadataResponse": f"{_NAMED}, 3 extensions string[]",
        "ModelReadyRequest": _NAMED,
        "ModelReadyResponse": "1 ready bool",
        "ModelMetadataRequest": _NAMED,
        "ModelMetadataResponse": "1 name string, 2 versions string[], 3 platform string, "
        "4 inputs TensorMetadata[], 5 outputs TensorMetadata[]",
        "TensorMetadata": _TENSOR,
        "ModelInferRequest": f"{_INFER}, 5 inputs InferTensor[], 6 outputs RequestedOutput[], "
        "7 raw_input_contents bytes[]",
        "ModelInferResponse": f"{_INFER}, 5 outputs InferTensor[], 6 raw_output_contents bytes[]",
        "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
        "InferTensor": f"{_TENSOR}, 4 parameters {{InferParameter}}, "
        "5 contents InferTensorContents",
        "RequestedOutput": "1 name string, 2 parameters {InferParameter}",
        "InferParameter": "1 bool_param bool|, 2 int64_param int64|, 3 string_param string|, "
        "4 double_param double|, 5 uint64_param uint64|",
        "InferTensorContents": "1 bool_contents bool[], 2 int_contents int32[], "
        "3 int64_contents int64[], 4 uint_contents uint32[], 5 uint64_contents uint64[], "
        "6 fp32_contents float[], 7 fp64_contents double[], 8 bytes_contents bytes[]",
        "RepositoryIndexRequest": "1 repository_name string, 2 ready bool",
        "RepositoryIndexResponse": "1 models ModelIndex[]",
        "ModelIndex": f"{_NAMED}, 3 state string, 4 reason string",
        # The start of a ModelInferRequest.
        "Address": "1 model_name string, 2 model_version string, 3 id string",
    },
)
SERVICE = "inference.GRPCInferenceService"
RAW_INPUT_FIELD, RAW_OUTPUT_FIELD = 7, 6
