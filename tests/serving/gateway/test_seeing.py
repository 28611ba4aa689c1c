"""Traces, timings, profiles and the commands that call a model."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from serving.gateway import tracing
from tests.serving.platforms.test_python import CALLS, code, serving, table
from tests.support.inprocess import TOKEN, InProcess
from tests.support.models import write_python
from tests.support.server import free_port, grpc_predict, tenserve, until

TRACE, PARENT = "ab" * 16, "cd" * 8
STAGES = ["queue", "decode", "batch", "run", "encode"]


@pytest.fixture
def spans(monkeypatch):
    """Those that reach a collector."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            received.extend(s for r in sent.resource_spans for c in r.scope_spans for s in c.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        yield received
        collector.shutdown()


@pytest.mark.parametrize("protocol", ["rest", "grpc", "open"])
def test_a_trace_goes_on_from_the_caller_through_a_composites_parts(protocol, spans, tmp_path):
    header = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    with serving(tmp_path, table(tmp_path), m=(CALLS["coroutine"], {"t": 1})) as server:
        server.predict("m", ["secret"], headers={"traceparent": f"00-{'ee' * 16}-{PARENT}-01"})
        server.predict("m", headers={"traceparent": f"00-{'ff' * 16}-{PARENT}-00"})
        if protocol == "grpc":
            with server.channel() as channel:
                grpc_predict(channel, "m", [1], metadata=list(header.items()))
        elif protocol == "rest":
            server.predict("m", headers=header)
        else:
            body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
            server.request("POST", "/v2/models/m/infer", body, header)
        own = until(
            lambda: len(found := [s for s in spans if s.trace_id.hex() == TRACE]) == 12 and found
        )
    names = {bytes.fromhex(PARENT): "caller"} | {each.span_id: each.name for each in own}
    stages = {(f"Predict {model}", stage) for model in "mt" for stage in STAGES}
    calls = {("caller", "Predict m"), ("Predict m", "Predict t")}
    assert {(names[each.parent_span_id], each.name) for each in own} == calls | stages
    assert "INVALID_ARGUMENT" in {each.status.message for each in spans}
    assert "secret" not in str(spans)
    assert "ff" * 16 not in {each.trace_id.hex() for each in spans}


@pytest.mark.parametrize(
    "more", [{"SDK_DISABLED": "True"}, {"TRACES_EXPORTER": "none"}, {"EXPORTER_OTLP_ENDPOINT": ""}]
)
def test_traces_are_off_unless_asked_for(more, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    assert tracing.is_wanted()
    for name, value in more.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert not tracing.is_wanted()


@pytest.fixture(scope="module")
def server(tmp_path_factory, exports):
    root = tmp_path_factory.mktemp("seeing")
    picky = code("assert x[0] == 7; return {'y': x}")
    write_python(root / "slow/1", code("time.sleep(0.02); return {'y': x}"))
    write_python(root / "counter/1", code("self.count += 1; return {'y': [self.count]}", "pass"))
    write_python(root / "picky/1", picky)
    write_python(root / "broken/1", "x = (")
    for kind in ("network", "examples"):
        exports.publish(root / f"{kind}/1", kind)
    export = shutil.copytree(exports.path("affine", 1), root / ".export")
    (root / "body.json").write_text('{"instances": [7]}')
    assert tenserve("warmup", export, root / "body.json").returncode == 0
    shutil.copytree(export / "assets.extra", root / "picky/1/assets.extra")
    with InProcess(root, model_root=str(root), allow_python_models=True, access_log=True) as server:
        until(lambda: server.get("/readyz").status == 200)
        yield server


def test_a_caller_can_ask_for_its_times_and_the_access_line_has_them(server):
    assert "Server-Timing" not in server.predict("slow").headers
    header = server.predict("slow", headers={"X-Server-Timing": "1", "X-Request-Id": "q"}).headers[
        "Server-Timing"
    ]
    times = {k: float(v) for k, v in (each.split(";dur=") for each in header.split(", "))}
    assert list(times) == [*STAGES, "transport", "total"]
    assert 20 <= times["run"] <= times.pop("total") == pytest.approx(sum(times.values()), abs=0.01)
    server.predict("slow", ["a"], headers={"X-Request-Id": "r"})
    until(lambda: "id=q version=1 batch_rows=1 queue_ms=" in server.log())
    until(lambda: "id=r code=INVALID_ARGUMENT version=1" in server.log())
    (split,) = until(lambda: server.admin("slow")["time_split"])
    assert (split["run_ms"] >= 20, split["batch_rows"]) == (True, 1)


def test_the_short_urls(server):
    assert (server.get("/").status, server.get("/").headers["location"]) == (302, "ui")
    assert b"tenserve_gpu_fallback" in server.get("/metrics").body


def test_a_profile_names_the_slowest_ops_and_writes_a_trace(server, tmp_path):
    shown = server.command("profile", "network", f"--trace={tmp_path}/trace.json").stdout
    assert all(word in shown for word in ("decode", "MatMul", "KIND OF OP")), shown
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any("MatMul" in each["name"] and each["ph"] == "X" for each in events)
    assert "writes state" in server.command("profile", "counter").stderr
    for method, action in ("POST", "profile"), ("GET", "warmup"):
        assert server.request(method, f"/admin/models/picky/{action}").status == 403
    bodies = server.request(
        "GET", "/admin/models/picky/warmup", None, {"Authorization": f"Bearer {TOKEN}"}
    )
    assert json.loads(bodies.json()["bodies"][0])["inputs"] == {"x": [7]}


def test_bench_names_the_limit(server):
    found = json.loads(
        server.command("bench", "slow", "--seconds=0.3", "--clients=4", "--json").stdout
    )
    assert (found["limit"], [each["clients"] for each in found["levels"]]) == ("run", [1, 4])
    assert all(each["rate"] and each["p99_ms"] >= each["p50_ms"] >= 20 for each in found["levels"])


def test_wait_uses_warmup_records_can_skip_the_predict_and_ends_on_a_failed_load(server):
    assert "and answers" in server.command("wait", "picky").stdout
    assert server.command("wait", "counter", "--no_predict").returncode == 0
    assert server.predict("counter").json() == {"predictions": [1]}
    assert "version 1 is FAILED. SyntaxError" in server.command("wait", "broken").stderr
    assert "FAILED" in server.command("status", "broken").stdout


def test_predict_takes_examples_and_hints_at_a_missing_at_sign(server):
    body = '{"examples": [{"x": 2.0}]}'
    assert "results" in server.command("predict", "examples", body).stdout
    assert "write @" in server.command("predict", "slow", server.folder / "body.json").stderr


@pytest.mark.parametrize("version", [["1"], ["--version=1"]])
def test_a_version_is_given_the_same_way_to_each_decision(server, version):
    for command in ("label", "slow", "stable"), ("promote", "slow"), ("rollback", "slow"):
        assert server.command(*command, *version).returncode == 0
    page = server.get("/metrics").body.decode()
    assert 'tenserve_rollout_events_total{event="rolled_back",model_name="slow"}' in page
