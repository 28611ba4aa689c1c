"""of_kserve.py REST_PORT GRPC_PORT: calls the server of tests/serving/platforms."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(binary):
    x, text = InferInput("x", [2], "FP32"), InferInput("text", [1], "BYTES")
    x.set_data_from_numpy(np.float32([1, 2]), binary_data=binary)
    text.set_data_from_numpy(np.array([b"ab"], object), binary_data=binary)
    return InferRequest(
        "onnx", [x, text], request_id="7", parameters={"binary_data_output": binary}
    )


def check(reply):
    outputs = {each.name: each.as_numpy().tolist() for each in reply.outputs}
    assert (reply.id, outputs["y"]) == ("7", [2, 3]), outputs
    assert outputs["loud"] in (["abab"], [b"abab"]), outputs


async def main():
    url, rest = f"http://127.0.0.1:{sys.argv[1]}", InferenceRESTClient(RESTConfig(protocol="v2"))
    grpc = InferenceGRPCClient(f"127.0.0.1:{sys.argv[2]}")
    assert await rest.is_server_live(url) and await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "onnx")
    assert await grpc.is_server_live() and await grpc.is_server_ready()
    assert await grpc.is_model_ready("onnx")
    for binary in (False, True):
        check(await rest.infer(url, request(binary), "onnx"))
        check(await grpc.infer(request(binary)))
    print("passed")


asyncio.run(main())
