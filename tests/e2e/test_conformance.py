"""Answers recorded from TensorFlow Serving, through each lane."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from tensorflow_serving.apis import predict_pb2

from tests.serving.protocol.test_tensors import bits, tensors
from tests.support.server import REPOSITORY, Server, grpc_predict, until

KIT = REPOSITORY / "tests/conformance"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("conformance")
    subprocess.run([sys.executable, KIT / "make_models.py", root / "models"], check=True)
    return root


@pytest.fixture(scope="module", params=["true", "false"], ids=["socket", "handle"])
def server(request, models):
    flags = f"--model_config_file={models}/models/models.config", f"--local_lane={request.param}"
    with Server(models, *flags, "--allow_version_labels_for_unavailable_models") as server:
        until(lambda: server.log().count(": available") == 12)
        server.wait_for("network", 1)
        until(lambda: server.get("/readyz").status == 200)
        server.by_handle = request.param == "false"
        yield server


def test_every_recorded_case(server):
    addresses = "--rest", f"127.0.0.1:{server.rest_port}", "--grpc", f"127.0.0.1:{server.port}"
    report = subprocess.run(
        [sys.executable, KIT / "run.py", *addresses], capture_output=True, text=True
    )
    assert report.stdout == "399 passed, 0 failed\n"


@given(
    tensor=tensors(tuple(map(np.dtype, ("f2", "f4", "f8", "c8", "i1", "i8", "u2", "u8", "?", "O"))))
)
def test_any_tensor_survives_the_server(server, tensor):
    if tensor.dtype.kind in "fc":  # Protobuf 5 changes a signalling NaN, in the client too.
        tensor = np.where(np.isnan(tensor), tensor.dtype.type("nan"), tensor)
    with server.channel() as channel:
        name = "string" if tensor.dtype == object else tensor.dtype.name
        assert bits(grpc_predict(channel, "echo", tensor, name)[0]["y"]) == bits(tensor)


def test_a_busy_replica_calls_its_gateway_back_on_the_handle_lane_only(server):
    for _ in range(300):
        assert server.predict("affine", [2]).json() == {"predictions": [5]}
    (gateway,) = server.titled(":Gateway")
    ports = {each.laddr.port for each in gateway.net_connections() if each.status == "LISTEN"}
    links = [each for replica in server.titled(":Replica") for each in replica.net_connections()]
    assert any(each.raddr and each.raddr.port in ports for each in links) == server.by_handle


@pytest.mark.newest  # Before 2.21, the stub cannot be imported beside a current protobuf.
def test_a_stock_stub_needs_no_metadata(server):
    from tensorflow_serving.apis import prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest(
        model_spec={"name": "affine"}, inputs={"x": tf.make_tensor_proto([2.0])}
    )
    with server.channel() as channel:
        reply, call = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict.with_call(
            request
        )
    assert tf.make_ndarray(reply.outputs["y"]) == [5]
    assert ("x-model-version", "2") in call.initial_metadata()
    assert server.predict("affine/labels/stable").version == 1
