"""The commands that need no server."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.cli import calls
from deployments.cli.main import _serve
from deployments.cli.monitor import trim_logs
from deployments.cli.serve import _new_token
from deployments.environment import token_file
from serving.config import model_file
from serving.core.routes import ModelSpec
from serving.engine.warmup import WARMUP_FILE
from serving.protocol import protos, tfrecord
from serving.protocol.tfs import grpc_client
from tests.serving.loaders.test_loaders import load
from tests.support.server import free_port, tenserve, write_config


def test_check_says_what_would_be_served_and_why(exports, tmp_path):
    for number in (1, 2):
        exports.publish(tmp_path / "m" / str(number), "affine", number)
    (tmp_path / "m/3").mkdir()
    entry = f'name: "m" base_path: "{tmp_path}/m" version_labels {{ key: "old" value: 1 }}'
    (tmp_path / "a.config").write_text(f"model_config_list {{ config {{ {entry} }} }}")
    (tmp_path / "a.yaml").write_text(tenserve("convert", "a.config", cwd=tmp_path).stdout)
    for name in ("a.config", "a.yaml"):
        assert tenserve("check", name, cwd=tmp_path).stdout.splitlines()[1:] == [
            "  version 2: policy latest",
            "  version 1: label old",
            "  warning: version 3 is not loaded: saved_model.pb is missing.",
            "1 of 1 models would be served.",
        ]
    shutil.rmtree(tmp_path / "m")
    assert tenserve("check", tmp_path / "a.yaml").returncode == 1


def test_check_shows_batching_settings(exports, tmp_path):
    base = exports.publish(tmp_path / "m/1", "affine", 1)
    model = {"name": "m", "base_path": base, "batching": {"max_batch_size": 8}}
    result = tenserve("check", write_config(tmp_path / "c.json", [model]))
    assert '  settings: {"batching":{"max_batch_size":8}}' in result.stdout.splitlines()
    assert result.stderr == ""


def test_a_second_server_leaves_the_firsts_token_alone(tmp_path):
    token = _new_token(tmp_path / "token")
    assert _new_token(tmp_path / "token") == ""
    assert (tmp_path / "token").read_text().split() == [token]
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


def test_publish_checks_the_export(exports, tmp_path):
    export = shutil.copytree(exports.path("affine", 1), tmp_path / "export")
    assert tenserve("publish", export, "m", "--version=7", cwd=tmp_path).returncode == 0
    (export / "variables/variables.index").unlink()
    assert "variables.index is missing" in tenserve("publish", export, tmp_path / "m").stderr
    assert [path.name for path in (tmp_path / "m").iterdir()] == ["7"]


def test_a_warmup_file_is_replayed(exports, tmp_path):
    export = shutil.copytree(exports.path("counter"), tmp_path / "export")
    (tmp_path / "r.JSONL").write_bytes(
        b"\xef\xbb\xbf" + b'{"signature_name": "add", "instances": [5]}\r\n\r\n' * 2
    )
    assert "--force" in tenserve("warmup", export, tmp_path / "r.JSONL").stderr
    assert tenserve("warmup", export, tmp_path / "r.JSONL", "--force").stdout.startswith("Wrote 2")
    assert (export / WARMUP_FILE).stat().st_mode == (export / "saved_model.pb").stat().st_mode
    servable, _ = load(export)
    assert servable.run("serving_default", {"x": np.array([0])}, ("y",))["y"] == 10
    before = (export / WARMUP_FILE).read_bytes()
    (tmp_path / "bad.json").write_text('{"instances": ["x"]}')
    assert (
        "request 1: Input 'x'"
        in tenserve("warmup", export, tmp_path / "bad.json", "--force").stderr
    )
    assert (export / WARMUP_FILE).read_bytes() == before


def test_without_a_server():
    result = tenserve("wait", "m", "--timeout=1", f"--url=127.0.0.1:{free_port()}")
    assert result.returncode == 1
    waiting, error = result.stderr.splitlines()
    assert waiting.startswith("Waiting: No server answers at http://127.0.0.1:")
    assert error.startswith("error: After 1 s: No server answers")
    for url in ("ftp://127.0.0.1", "http://", "127.0.0.1:port"):
        assert "argument --url: give it as" in tenserve("status", f"--url={url}").stderr
    assert "--rest_api_port=8501" in tenserve("serve", "--help").stdout


def test_wait_gives_up_at_once_on_a_refused_key(request):
    shown = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.headers["Authorization"])
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        (local := token_file(server.server_port)).write_text("found")
        request.addfinalizer(local.unlink)
        env = os.environ | {"TENSERVE_TOKEN": "given"}
        result = tenserve("wait", "m", f"--url=127.0.0.1:{server.server_port}", env=env)
    assert (result.returncode, shown) == (1, ["Bearer given"])
    assert result.stderr.startswith("error: The key is wrong")


def test_the_drop_in_command_has_tensorflow_servings_defaults(monkeypatch):
    monkeypatch.setattr("deployments.cli.serve.serve", lambda config, *_: config)
    ours, theirs = (_serve(["--model_base_path=/m"], drop_in) for drop_in in (False, True))
    assert (ours.host, ours.rest_api_port, ours.wait_for_models) == ("127.0.0.1", 8501, False)
    assert (theirs.rest_api_port, theirs.wait_for_models) == (0, True)
    assert theirs.host in ("::", "0.0.0.0")


def test_rays_logs_are_trimmed_by_count_and_size(tmp_path):
    (logs := tmp_path / "session_latest/logs").mkdir(parents=True)
    (tmp_path / "ray.log").touch()
    for size, kept in ((1, 200), (10 << 20, 10)):
        for age in range(210):
            with (logs / str(age)).open("w") as file:
                file.truncate(size)
            os.utime(logs / str(age), (0, 1000 - age))
        trim_logs(tmp_path)
        assert sorted(int(path.name) for path in logs.iterdir()) == list(range(kept))


def test_warmup_checks_shapes_and_takes_a_request_log(exports, tmp_path):
    export = shutil.copytree(exports.path("affine", 1), tmp_path / "export")
    (tmp_path / "a.json").write_text('{"instances": [[1]]}')
    assert (
        "has the shape [1, 1], not [-1]" in tenserve("warmup", export, tmp_path / "a.json").stderr
    )
    request = protos.PredictRequest.FromString(
        grpc_client.request(ModelSpec("m"), "", {"x": np.float32([1])})
    )
    log = protos.PredictionLog(predict_log={"request": request, "response": {"model_spec": {}}})
    (tmp_path / "log.tfrecord").write_bytes(tfrecord.encode(log.SerializeToString()) * 3)
    assert tenserve("warmup", export, tmp_path / "log.tfrecord").stdout.startswith("Wrote 3")


def test_the_servers_help_starts_with_usage_and_groups_its_flags():
    lines = tenserve("serve", "--help").stdout.splitlines()
    assert lines[0].startswith("usage: tenserve serve --model_name")
    assert len([line for line in lines if line.endswith(":") and line[0] != " "]) == 8


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_a_text_proto_with_other_line_ends(end):
    lines = "# A comment", "model_config_list {", 'config { name: "m" base_path: "/m" }', "}"
    assert [each.name for each in model_file.parse(end.join(lines).encode(), "a.config")] == ["m"]


def test_wait_reports_changing_progress_every_three_seconds(monkeypatch, capsys):
    reasons = [f"{count} calls so far" for count in range(30)]

    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(calls, "time", clock)
    monkeypatch.setattr(calls, "_why_not_available", lambda _: reasons and reasons.pop(0))
    calls.wait(SimpleNamespace(model="m", timeout=60, body=None, no_predict=True, json=False))
    assert capsys.readouterr().err.splitlines() == [
        f"Waiting: {count} calls so far" for count in (0, 13, 26)
    ]
