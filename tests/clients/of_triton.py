"""of_triton.py REST_PORT GRPC_PORT: calls the server of tests/serving/platforms."""

import queue
import sys

import numpy as np
from tritonclient import grpc, http, utils

KINDS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
VALUES = {kind: np.array([[0, 1], [1, 0]]).astype(kind) for kind in KINDS.split()}
VALUES["uint64"][0, 0], VALUES["int64"][0, 0] = 2**64 - 1, -(2**63)
VALUES["string"] = np.array([[b"", b"a"], ["é".encode(), b"b c"]], object)


def inputs(module, values, **options):
    made = []
    for name, value in values.items():
        made.append(module.InferInput(name, value.shape, utils.np_to_triton_dtype(value.dtype)))
        made[-1].set_data_from_numpy(value, **options)
    return made


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except utils.InferenceServerException as error:
        return str(error)
    return ""


def either(module, client, as_json):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata(**as_json)["name"] == "tenserve"
    assert client.is_model_ready("onnx") and client.is_model_ready("onnx", "stable")
    assert not client.is_model_ready("onnx", "2") and not client.is_model_ready("absent")
    found = client.get_model_metadata("table", **as_json)
    assert (found["platform"], found["versions"]) == ("lookup_table", ["1"])
    assert [(e["name"], e["datatype"]) for e in found["inputs"]] == [("keys", "INT64")]
    index = client.get_model_repository_index(**as_json)
    ready = {e["name"] for e in (index["models"] if as_json else index) if e["state"] == "READY"}
    assert ready == {"echo", "count", "onnx", "table", "tool"}
    values = VALUES | {"string": np.array([[b"\0", b"\xff"], [b"a\0", b"x" * 70_000]], object)}
    result = client.infer("echo", inputs(module, values), "stable", request_id="7")
    assert all(result.as_numpy(name).tolist() == value.tolist() for name, value in values.items())
    assert result.get_response(**as_json)["id"] == "7"
    x = {"x": np.float32([1, 2])}
    sized = client.infer("tool", inputs(module, x), parameters={"signature_name": "size"})
    assert sized.as_numpy("y").tolist() == [2, 2]
    both = inputs(module, x | {"text": np.array([b"a"], object)})
    one = client.infer("onnx", both, outputs=[module.InferRequestedOutput("loud")])
    assert (one.as_numpy("loud").tolist(), one.as_numpy("y")) == ([b"aa"], None)
    assert "must be FP32" in error_of(client.infer, "tool", inputs(module, {"x": np.ones(1)}))
    assert "not found" in error_of(client.infer, "absent", inputs(module, x))
    top = [module.InferRequestedOutput("y", class_count=1)]
    assert "classification" in error_of(client.infer, "tool", inputs(module, x), outputs=top)


rest = http.InferenceServerClient(f"127.0.0.1:{sys.argv[1]}")
either(http, rest, {})
as_text = [http.InferRequestedOutput(name, binary_data=False) for name in VALUES]
plain = inputs(http, VALUES, binary_data=False)
result = rest.infer("echo", plain, outputs=as_text, request_compression_algorithm="gzip")
assert all((result.as_numpy(name) == VALUES[name]).all() for name in KINDS.split())
assert result.as_numpy("string").tolist() == [["", "a"], ["é", "b c"]]

client, results = grpc.InferenceServerClient(f"127.0.0.1:{sys.argv[2]}"), queue.Queue()
either(grpc, client, {"as_json": True})
client.start_stream(lambda result, error: results.put(error or result))
for model, values in (
    ("count", {"n": np.int64([3])}),
    ("absent", {}),
    ("table", {"keys": np.int64([4])}),
):
    client.async_stream_infer(model, inputs(grpc, values), enable_empty_final_response=True)
*items, end, failure, single = (results.get(timeout=60) for _ in range(6))
client.stop_stream()
assert [each.as_numpy("i")[0] for each in items] == [1000, 1001, 1002]
final = [
    e.get_response().parameters["triton_final_response"].bool_param for e in (*items, end, single)
]
assert final == [False, False, False, True, True]
assert ("not found" in str(failure), single.as_numpy("values")[0]) == (True, 5)
print("passed")
