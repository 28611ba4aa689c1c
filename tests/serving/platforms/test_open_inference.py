import json
import subprocess
from contextlib import closing

import grpc
import pytest

from serving.protocol.open_inference.messages import SCHEMA, SERVICE
from tests.serving.platforms.conftest import COUNT
from tests.support.inprocess import InProcess
from tests.support.models import write_python, write_table
from tests.support.server import REPOSITORY, program, until

CLIENTS = REPOSITORY / "build/clients/bin/python"
X = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}


@pytest.mark.skipif(not CLIENTS.exists(), reason="`make test` installs the clients")
@pytest.mark.parametrize("client", ["of_triton", "of_kserve"])
def test_stock_clients(server, client):
    command = (
        CLIENTS,
        REPOSITORY / f"tests/clients/{client}.py",
        str(server.rest_port),
        str(server.port),
    )
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "passed\n", result.stderr[-3000:]


def test_grpcurl_finds_the_service(server):
    body = {
        "model_name": "tool",
        "inputs": [{**X, "data": None, "contents": {"fp32_contents": [1, 2]}}],
    }
    del body["inputs"][0]["data"]
    command = program("grpcurl"), "-plaintext", "-d", json.dumps(body), f"127.0.0.1:{server.port}"
    reply = json.loads(subprocess.check_output([*command, f"{SERVICE}/ModelInfer"]))
    assert reply["rawOutputContents"] == ["AAAAQAAAQEA="]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, '"inputs" must be a list'),
        ({"inputs": [1]}, "must be an object"),
        ({"inputs": [X, X]}, "given twice"),
        ({"inputs": [X | {"name": "z"}]}, "Missing: ['x']"),
        ({"inputs": [X | {"shape": [3]}]}, "2 values, which is not the shape [3]"),
        ({"inputs": [X | {"shape": [-1]}]}, "none negative"),
        ({"inputs": [X | {"shape": [2.0]}]}, "list of sizes"),
        ({"inputs": [X | {"shape": [0, 2**60], "data": []}]}, "--max_tensor_bytes"),
        ({"inputs": [X | {"shape": [1, 2], "data": [[1], [2]]}]}, "nested as [2, 1]"),
        ({"inputs": [X | {"data": [1, "2"]}]}, "a string"),
        ({"inputs": [X | {"parameters": {"binary_data_size": 8}}]}, "more than what follows"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, "may name each of ['y']"),
        ({"inputs": [X], "parameters": {"signature_name": "z"}}, "not found in signature"),
    ],
)
def test_a_bad_request_is_told_the_cause(server, body, cause):
    reply = server.request("POST", "/v2/models/tool/infer", body)
    assert (reply.status, cause in reply.json()["error"]) == (400, True), reply.body


@pytest.mark.parametrize("length", ["999", "-1", "x", "2"])
def test_a_wrong_header_length(server, length):
    headers = {"Inference-Header-Content-Length": length}
    assert server.request("POST", "/v2/models/tool/infer", {"inputs": [X]}, headers).status == 400


def test_a_long_json_tensor(server):
    tensor = X | {"shape": [5000], "data": list(range(5000))}
    reply = server.request("POST", "/v2/models/tool/versions/1/infer", {"inputs": [tensor]})
    assert (reply.version, reply.json()["outputs"][0]["data"]) == (1, list(range(1, 5001)))


def test_keys_guard_all_but_health(tmp_path):
    (tmp_path / "keys").write_text("key")
    model = {
        "name": "m",
        "base_path": write_table(tmp_path / "m/1", 1),
        "model_platform": "lookup_table",
    }
    with (
        InProcess(tmp_path, model, api_keys_file=f"{tmp_path}/keys") as server,
        server.channel() as channel,
    ):
        until(lambda: server.get("/v2/health/ready").status == 200)
        paths = "GET /v2", "GET /v2/models/m", "GET /v2/models/m/ready", "POST /v2/repository/index"
        for each in (*paths, "POST /v2/models/m/infer", "POST /v2/models/m/infer_stream"):
            assert server.request(*each.split()).status == 401
        assert channel.unary_unary(f"/{SERVICE}/ServerReady")(b"") == b"\x08\x01"
        for name in (
            "ModelInfer",
            "ModelStreamInfer",
            "ModelMetadata",
            "ModelReady",
            "RepositoryIndex",
        ):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                channel.unary_unary(f"/{SERVICE}/{name}")(b"\x0a\x01m")


def open_events(server, count):
    connection = server.connect()
    body = {"inputs": [{"name": "n", "datatype": "INT64", "shape": [1], "data": [count]}]}
    connection.request("POST", "/v2/models/count/infer_stream", json.dumps(body))
    return connection, connection.getresponse()


def numbers(text):
    events = [json.loads(each.rpartition(b"data: ")[2]) for each in text.split(b"\n\n")[:-1]]
    return [each.get("error") or each["outputs"][0]["data"][0] for each in events]


def open_grpc(channel, count):
    tensor = {
        "name": "n",
        "datatype": "INT64",
        "shape": [1],
        "contents": {"int64_contents": [count]},
    }
    request = SCHEMA["ModelInferRequest"](model_name="count", inputs=[tensor]).SerializeToString()
    return channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(iter([request]), timeout=90)


def test_events_end_with_the_generator_or_its_error(server):
    connection, reply = open_events(server, 3)
    with closing(connection):
        assert reply.headers["content-type"] == "text/event-stream"
        assert numbers(reply.read()) == [1000, 1001, 1002]
        connection.request("GET", "/healthz")
        assert connection.getresponse().status == 200
    assert open_events(server, 0)[1].read() == b""
    assert numbers(open_events(server, 14)[1].read())[12:] == [
        1012,
        "The model raised KeyError: 'unlucky'",
    ]
    assert "infer_stream" in server.predict("count", [3]).json()["error"]


@pytest.mark.parametrize("protocol", ["events", "grpc"])
def test_a_slow_client_holds_the_generator_back_and_one_that_leaves_stops_it(server, protocol):
    log, seen = server.folder / "count/log", []

    def has_stopped():
        seen.append(log.read_text())
        return seen[-1].startswith("made") and len(seen) > 10 and len(set(seen[-10:])) == 1

    log.write_text("")
    with server.channel() as channel:
        call = open_grpc(channel, -(10**6)) if protocol == "grpc" else open_events(server, -(10**6))
        until(has_stopped)
        assert int(seen[-1].split()[-1]) < 500
        call.cancel() if protocol == "grpc" else [each.close() for each in call]
        until(lambda: log.read_text().startswith("closed"))
    (gateway,) = (each for each in server.apps.values() if hasattr(each, "plane"))
    until(lambda: not any(each.streams for each in gateway.plane.dispatchers.values()))


def test_results_come_as_they_are_made_and_a_swap_lets_a_stream_finish(tmp_path):
    base = write_python(tmp_path / "count/1", COUNT)
    with InProcess(
        tmp_path, {"name": "count", "base_path": base, "model_platform": "python"}
    ) as server:
        server.wait_for("count", 1)
        (base / "paused").touch()
        _, old = open_events(server, 5)
        assert numbers(old.readline() + old.readline()) == [1000]
        write_python(base / "2", COUNT)
        server.wait_for("count", 2)
        assert numbers(open_events(server, 1)[1].read()) == [2000]
        assert server.states("count")[1] == "UNLOADING"
        (base / "paused").unlink()
        assert numbers(old.read()) == [1001, 1002, 1003, 1004]
        until(lambda: server.states("count")[1] == "END")
        page = server.get("/monitoring/prometheus/metrics").body.decode()
        assert 'request_count{model_name="count",status="OK"}' in page
