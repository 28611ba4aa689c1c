"""What an operator relies on: probes, metrics, logs, limits and security."""

import gzip
import http.client
import json
import os
import re
import resource
import socket
import ssl
import subprocess
import time
import urllib.parse
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from deployments.environment import token_file
from serving.engine.warmup import read_records
from serving.protocol import protos
from tests.support import stores
from tests.support.gateway import PREDICT
from tests.support.models import write_table
from tests.support.server import (
    REPOSITORY,
    Client,
    Server,
    Traffic,
    free_port,
    grpc_predict,
    program,
    tenserve,
    until,
    write_config,
)

ODD_NAME = 'odd "name" <b>'


@pytest.fixture(scope="module")
def server(tmp_path_factory, exports):
    folder = tmp_path_factory.mktemp("production")
    tool = exports.publish(folder / "tool/1", "tool", 1)
    (tool / "1/batching_params.pbtxt").write_text(
        "max_batch_size { value: 4 } allowed_batch_sizes: 4"
    )
    logged = {
        "log_collector_config": {"filename_prefix": f"{folder}/logs/r"},
        "sampling_config": {"sampling_rate": 1},
    }
    plain = {"base_path": tool, "batching": False, "isolation": "shared"}
    models = [
        plain | {"name": "m"},
        plain | {"name": ODD_NAME, "logging_config": logged},
        {"name": "batched", "base_path": tool, "isolation": "shared"},
        {
            "name": "count",
            "base_path": exports.publish(folder / "count/1", "tool", 1, "counts"),
            "max_concurrency": 1,
        },
    ]
    (folder / "monitoring").write_text('prometheus_config { enable: true path: "/metrics" }')
    flags = (
        f"--model_config_file={write_config(folder / 'models.json', models)}",
        "--model_config_file_poll_wait_seconds=0.3",
        f"--monitoring_config_file={folder}/monitoring",
        "--enable_batching",
        "--enable_per_model_batching_parameters",
        "--rest_api_enable_cors_support",
        "--max_request_bytes=1000000",
        "--max_queued_requests=8",
        "--rest_api_timeout_in_ms=3000",
        "--read_timeout_seconds=1",
        "--idle_timeout_seconds=2",
        "--log_format=json",
        "--access_log",
        "--enable_serialization_as_tensor_content",
        f"--grpc_socket_path={folder}/grpc",
        "--grpc_channel_arguments=grpc.max_connection_age_ms=2000,grpc.keepalive_time_ms=5000",
    )
    with Server(folder, *flags) as server:
        assert server.wait_until_open().get("/healthz").status == 200
        until(lambda: server.get("/readyz").status == 200)
        server.models = models
        yield server


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name


def test_grpc_health_on_the_unix_socket(server):
    with grpc.insecure_channel(f"unix:{server.folder}/grpc") as channel:
        stub, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        assert (
            stub.Check(ask(service="PredictionService")).status
            == next(stub.Watch(ask())).status
            == 1
        )
        assert failure(stub.Check, ask(service="other")) == "NOT_FOUND"


def test_grpcurl_works_by_reflection(server):
    request = {
        "model_spec": {"name": "m"},
        "inputs": {
            "x": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [1]}
        },
    }
    command = (
        program("grpcurl"),
        "-plaintext",
        "-d",
        json.dumps(request),
        f"127.0.0.1:{server.port}",
    )
    reply = json.loads(
        subprocess.check_output([*command, "tensorflow.serving.PredictionService/Predict"])
    )
    assert reply["outputs"]["y"]["tensor_content"] == "AAAAQA=="  # 2.0
    assert server.predict("m").json() == {"predictions": [2.0]}


def test_nginx_in_front(server, tmp_path):
    front = Client()
    temporary = "".join(
        f"{k}_temp_path {tmp_path};" for k in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        f"http {{ access_log off; {temporary}"
        f"server {{ listen 127.0.0.1:{front.port} http2;"
        f"location / {{ grpc_pass 127.0.0.1:{server.port}; }} }}"
        f"server {{ listen 127.0.0.1:{front.rest_port};"
        f"location / {{ proxy_pass http://127.0.0.1:{server.rest_port}; }} }} }}"
    )
    with stores.running(
        [program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"], front.rest_port
    ):
        with Traffic(front, "m") as traffic:
            traffic.sees(1, 50)
        with front.channel() as channel:
            assert failure(grpc_predict, channel, "none", [1]) == "NOT_FOUND"


def test_connections_are_renewed_without_a_failed_call(server):
    states = []
    with server.channel() as channel, Traffic(server, "m", threads=4, pause=0.002):
        grpc_predict(channel, "m", [1])
        channel.subscribe(states.append)
        until(
            lambda: (
                grpc_predict(channel, "m", [1]) and states.count(grpc.ChannelConnectivity.READY) > 2
            ),
            20,
        )


def test_cors_and_request_ids(server):
    reply = server.request(
        "OPTIONS", "/v1/models/m:predict", headers={"Origin": "https://a.example"}
    )
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert server.request("OPTIONS", "/v1/models/m:predict").status == 400
    assert (
        server.predict("m", [98765.5], headers={"X-Request-Id": "abc-1"}).headers["X-Request-Id"]
        == "abc-1"
    )
    (line,) = until(
        lambda: [json.loads(line) for line in server.log().splitlines() if "abc-1" in line]
    )
    assert (line["status"], line["path"]) == ("200", "/v1/models/m:predict")
    assert "98765.5" not in server.log()


def test_sampled_calls_make_a_warmup_file(server):
    server.predict(urllib.parse.quote(ODD_NAME), [7])
    (path,) = until(lambda: list((server.folder / "logs").glob("r-*.tfrecord")))
    ((_, request),) = read_records(path.read_bytes())
    assert protos.PredictRequest.FromString(request).inputs["x"].float_val == [7]


def test_size_limits_hold_after_gzip(server):
    large = b'{"instances": [1]' + b" " * 2_000_000 + b"}"
    assert (
        server.request(
            "POST", "/v1/models/m:predict", gzip.compress(large), {"Content-Encoding": "gzip"}
        ).status
        == 429
    )
    assert (
        server.request("POST", "/v1/models/m:predict", None, {"Content-Length": "2000000"}).status
        == 429
    )
    with server.channel() as channel:
        assert (
            grpc_predict(channel, "m", np.zeros(9999, "f"), compression=grpc.Compression.Gzip)[0][
                "y"
            ].sum()
            == 9999
        )
        for compression in (None, grpc.Compression.Gzip):
            assert (
                failure(grpc_predict, channel, "m", np.zeros(500_000, "f"), compression=compression)
                == "RESOURCE_EXHAUSTED"
            )


def test_requests_that_would_fill_memory_are_refused_under_a_cap(server):
    pids = server.admin()["gateways"][0]["pid"], server.replicas("m", 1)[0]["pid"]
    processes, unlimited = list(map(psutil.Process, pids)), resource.RLIM_INFINITY
    packer = zlib.compressobj(wbits=31)
    bomb = b"".join([packer.compress(bytes(1 << 20)) for _ in range(400)]) + packer.flush()
    shaped = {"x": {"dtype": 1, "tensor_shape": {"dim": [{"size": 300_000_000}]}}}
    huge = protos.PredictRequest(model_spec={"name": "m"}, inputs=shaped).SerializeToString()

    def rest(body, headers=None):
        return server.request("POST", "/v1/models/m:predict", body, headers).json()["error"]

    try:
        for process in processes:
            process.rlimit(
                psutil.RLIMIT_DATA, (process.memory_info().data + (200 << 20), unlimited)
            )
        assert "--max_request_bytes" in rest(bomb, {"Content-Encoding": "gzip"})
        assert "--max_request_bytes" in rest(bytes(1 << 20) for _ in range(400))
        assert "JSON Parse error" in rest(b'{"inputs":' + b"[" * 400_000 + b"]" * 400_000 + b"}")
        assert "nested" in rest(b'{"inputs":' + b"[" * 500 + b"1" + b"]" * 500 + b"}")
        with server.channel() as channel:
            call = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
            for body, flag in ((huge, "--max_tensor_bytes"), (bytes(400 << 20), "--max_request_b")):
                with pytest.raises(grpc.RpcError, match=flag):
                    call(body, timeout=20)
        assert server.predict("m").status == 200
    finally:
        for process in processes:
            process.rlimit(psutil.RLIMIT_DATA, (unlimited, unlimited))


HEAD = b"POST /v1/models/count:predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.parametrize(
    "sent", [b"", HEAD[:20], HEAD % 9 + b"{", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"]
)
def test_slow_and_idle_connections_are_closed(server, sent):
    with socket.create_connection(("127.0.0.1", server.rest_port), timeout=15) as connection:
        connection.sendall(sent)
        assert b"Traceback" not in connection.makefile("rb").read()


def test_old_and_odd_http(server):
    body = b'{"instances": [1]}'
    post = b"POST /v1/models/m:predict HTTP/1.%d\r\n%bContent-Length: 18\r\n\r\n" + body
    requests = [
        post % (0, b"Connection: keep-alive\r\n"),
        post % (1, b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"),
        b"HEAD /healthz HTTP/1.1\r\n\r\n",
        post % (1, b"Expect: 100-continue\r\n"),
        post % (0, b""),
    ]
    for sent, answers, last in [
        (b"".join(requests), 4, b"[2.0]}"),
        (requests[0] + b"nonsense\r\n", 1, b'."}'),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000, 0, b'64 KiB."}'),
    ]:
        with socket.create_connection(("127.0.0.1", server.rest_port), timeout=15) as connection:
            connection.sendall(sent)
            received = connection.makefile("rb").read()
        assert (received.count(b'{"predictions":[2.0]}'), received.endswith(last)) == (
            answers,
            True,
        )


def queued(server, count):
    series = b'tenserve_queued_requests{model_name="count",version="1"} %d.0' % count
    until(lambda: series in server.get("/metrics").body)


def test_overload_is_refused_and_expired_or_abandoned_calls_never_run(server):
    def add(seconds=0.0):
        return server.predict("count", [seconds], "add")

    with ThreadPoolExecutor(16) as pool, server.channel() as channel:
        start = grpc_predict(channel, "count", [0], "add")[0]["y"]
        slow = protos.PredictRequest(
            model_spec={"name": "count", "signature_name": "add"},
            inputs={"x": {"dtype": 1, "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [7]}},
        )
        running = channel.unary_unary(PREDICT).future(slow.SerializeToString())
        assert (
            failure(grpc_predict, channel, "count", [0], "add", timeout=0.5) == "DEADLINE_EXCEEDED"
        )
        body = b'{"signature_name": "add", "instances": [0]}'
        with socket.create_connection(("127.0.0.1", server.rest_port)) as leaving:
            leaving.sendall(HEAD % len(body) + body)
            queued(server, 1)
        queued(server, 0)
        assert (
            failure(grpc_predict, channel, "count", [0], "add", timeout=0.2) == "DEADLINE_EXCEEDED"
        )
        queued(server, 0)
        waiting = [pool.submit(add) for _ in range(8)]
        queued(server, 8)
        assert (add().status, server.predict("m").status) == (503, 200)
        assert [call.result().status for call in waiting] == [504] * 8
        assert running.result()
        assert grpc_predict(channel, "count", [0], "add")[0]["y"] == start + 2


def test_a_slow_call_holds_up_no_other(server):
    with (
        ThreadPoolExecutor(3) as pool,
        Traffic(server, "m", threads=6, pause=0) as traffic,
        server.channel() as channel,
    ):
        traffic.sees(1, 100)
        slow = [pool.submit(grpc_predict, channel, "m", [5], "wait") for _ in range(3)]
        assert [call.result()[0]["y"] for call in slow] == [6] * 3
    assert traffic.slowest < 5


def test_batching_changes_without_a_reload(server):
    def rows():
        page = server.get("/metrics").body.decode()
        found = re.findall(r"(?:input|processed)_batch_size_sum (.*)", page)
        return np.array(found or [0, 0], float)

    def rows_of(name, signature=""):
        """Of callers, and in all, that batches held."""
        before = rows()
        assert server.predict(name, [0], signature).json() == {"predictions": [1]}
        return list(rows() - before)

    assert [rows_of("batched"), rows_of("batched", "size"), rows_of("m")] == [
        [1, 4],
        [0, 0],
        [0, 0],
    ]
    assert "size: mixes rows" in server.command("status", "batched").stdout
    assert server.predict("batched", [0] * 5).status == 400
    server.models[2]["batching"] = {"batch_timeout_micros": 60_000_000}
    write_config(server.folder / "models.json", server.models)
    until(lambda: rows_of("batched") == [1, 1])
    assert server.log().count("batched version 1: loading") == 1


def test_prometheus_runs_the_dashboard_and_the_alerts(server, tmp_path):
    port, rules = free_port(), REPOSITORY / "examples/monitoring/alerts.yaml"
    job = {
        "job_name": "tenserve",
        "static_configs": [{"targets": [f"127.0.0.1:{server.rest_port}"]}],
    }
    (tmp_path / "p.yaml").write_text(
        json.dumps(
            {
                "global": {"scrape_interval": "1s"},
                "rule_files": [str(rules)],
                "scrape_configs": [job],
            }
        )
    )

    def query(text):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(text)}"
        return json.load(urllib.request.urlopen(url))["data"]["result"]

    def with_traffic(text):
        (
            server.predict("m", ["bad"]),
            server.predict(f"unknown{time.monotonic()}"),
            server.predict("batched"),
        )
        return [each for each in query(text) if each["value"][1] != "NaN"]

    command = (
        program("prometheus"),
        f"--config.file={tmp_path}/p.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
    )
    with (
        stores.running([*command, f"--web.listen-address=127.0.0.1:{port}"], port),
        Traffic(server, "m"),
    ):
        errors = 'sum by(model_name)(rate(:tensorflow:serving:request_count{status!="OK"}[1m]))'
        names = until(
            lambda: {each["metric"].get("model_name", "") for each in with_traffic(errors)}
        )
        assert {"m", ""} <= names <= {"", *(model["name"] for model in server.models)}
        panels = json.loads((REPOSITORY / "examples/monitoring/dashboard.json").read_text())[
            "panels"
        ]
        for panel in panels:
            assert until(lambda: with_traffic(panel["targets"][0]["expr"]), 20)
        for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]:
            found = query(rule["expr"].rsplit(maxsplit=2)[0])
            assert found or "tenserve_rollout" in rule["expr"], rule["alert"]  # It has no rollout.
        assert query(f"tenserve_available_versions{{model_name={json.dumps(ODD_NAME)}}}")
    page = server.get("/metrics").body.decode()
    assert (
        ':request_latency_bucket{API="Predict",entrypoint="GRPC",le="32.4",model_name="m"}' in page
    )
    batching = "queuing_latency", "input_batch_size", "processed_batch_size", "padding_size"
    for name in ("model_warmup_latency", *(f"batching_session:{each}" for each in batching)):
        assert f"\n:tensorflow:serving:{name}_count" in page
    assert ":tensorflow:cc:saved_model:load_attempt_count{" in page


def test_tls_with_client_certificates_and_keys(tmp_path):
    for name in ("server", "client"):
        options = "-newkey rsa:2048 -nodes -addext subjectAltName=IP:127.0.0.1"
        options += " -addext basicConstraints=critical,CA:FALSE"
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"
        subprocess.run(
            [program("openssl"), "req", "-x509", *options.split(), *files],
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
    pem = {path.name: path.read_text() for path in tmp_path.iterdir()}
    fields = {
        "server_key": pem["server.key"],
        "server_cert": pem["server.crt"],
        "custom_ca": pem["client.crt"],
        "client_verify": True,
    }
    (tmp_path / "ssl").write_text(
        "\n".join(f"{key}: {json.dumps(value)}" for key, value in fields.items())
    )
    (tmp_path / "keys").write_text("\ufeff# Team A\r\nkey-a\r\n\r\n")
    config = write_config(
        tmp_path / "c.json",
        [
            {
                "name": "t",
                "base_path": write_table(tmp_path / "t/1", 1),
                "model_platform": "lookup_table",
            }
        ],
    )
    context = ssl.create_default_context(cafile=tmp_path / "server.crt")
    with Server(
        tmp_path,
        f"--model_config_file={config}",
        "--ssl_config_file=ssl",
        "--rest_ssl_config_file=ssl",
        "--api_keys_file=keys",
    ) as server:
        with pytest.raises((OSError, http.client.HTTPException)):
            server.wait_until_open().get("/healthz")
        server.connect = lambda: http.client.HTTPSConnection(
            "127.0.0.1", server.rest_port, context=context
        )
        with pytest.raises(OSError):
            server.get("/healthz")
        context.load_cert_chain(tmp_path / "client.crt", tmp_path / "client.key")
        until(lambda: server.get("/readyz").status == 200)
        assert {server.get(path).status for path in ("/v1/models/t", "/admin/models", "/ui")} == {
            401
        }
        assert [
            server.predict("t", [1], headers={"Authorization": f"Bearer {key}"}).status
            for key in ("key-a", "key-b", "")
        ] == [200, 401, 401]
        assert (
            server.request(
                "POST", "/admin/models/t/rollback", {}, {"Authorization": "Bearer key-a"}
            ).status
            == 403
        )
        (tmp_path / "client.pem").write_text(pem["client.crt"] + pem["client.key"])
        status = "status", f"--url=https://127.0.0.1:{server.rest_port}"
        trusting = {"cwd": tmp_path, "env": os.environ | {"SSL_CERT_FILE": "server.crt"}}
        assert "AVAILABLE" in tenserve(*status, "--cert_file=client.pem", **trusting).stdout
        assert "and its key" in tenserve(*status, "--cert_file=client.crt", **trusting).stderr
        assert "may need --cert_file" in tenserve(*status, **trusting).stderr

        def call(credentials, key):
            with grpc.secure_channel(
                f"127.0.0.1:{server.port}",
                grpc.ssl_channel_credentials(*(pem[n].encode() for n in credentials)),
            ) as channel:
                return grpc_predict(
                    channel,
                    "t",
                    np.array([1]),
                    name="keys",
                    metadata=[("authorization", f"Bearer {key}")],
                )[1]

        whole = "server.crt", "client.key", "client.crt"
        assert call(whole, "key-a") == 1
        secrets = (
            "key-a",
            pem["server.key"].splitlines()[5],
            token_file(server.rest_port).read_text().strip(),
        )
        stored = server.ray_store()
        assert (
            b"lookup_table" in stored,
            [each for each in secrets if each.encode() in stored],
        ) == (True, [])
        assert (failure(call, whole, "key-b"), failure(call, whole[:1], "key-a")) == (
            "UNAUTHENTICATED",
            "UNAVAILABLE",
        )
        with server.channel() as plain:
            assert failure(grpc_predict, plain, "t", [1]) == "UNAVAILABLE"


def test_nodes_grpc_client(server):
    script = """
    const grpc = require("@grpc/grpc-js"), [address, hex] = process.argv.slice(1), same = (x) => x;
    const client = new grpc.Client(address, grpc.credentials.createInsecure());
    client.makeUnaryRequest("/tensorflow.serving.PredictionService/Predict", same, same,
      Buffer.from(hex, "hex"), (error, reply) => console.log(error?.code ?? reply.toString("hex")));
    """
    if subprocess.run([program("node"), "-e", 'require("@grpc/grpc-js")']).returncode:
        pytest.skip("@grpc/grpc-js is not on NODE_PATH")

    def call(name):
        request = protos.PredictRequest(model_spec={"name": name}, inputs={"x": {"dtype": 1}})
        arguments = f"127.0.0.1:{server.port}", request.SerializeToString().hex()
        return subprocess.check_output(["node", "-e", script, *arguments], text=True).strip()

    reply = protos.PredictResponse.FromString(bytes.fromhex(call("m")))
    assert (reply.outputs["y"].tensor_content, call("none")) == (np.float32(1).tobytes(), "5")
