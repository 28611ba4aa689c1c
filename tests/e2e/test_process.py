"""Starting and stopping."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.models import write_table
from tests.support.server import (
    BIN,
    REPOSITORY,
    Server,
    all_gone,
    free_port,
    is_open,
    program,
    tenserve,
    until,
    write_config,
)


@pytest.fixture
def table_flag(tmp_path):
    models = [
        {
            "name": "t",
            "base_path": write_table(tmp_path / "t/1", 1),
            "model_platform": "lookup_table",
        }
    ]
    return f"--model_config_file={write_config(tmp_path / 'models.json', models)}"


def test_mistakes_get_their_cure_at_once(exports, tmp_path):
    (tmp_path / "model.keras").touch()
    (tmp_path / "old.h5").touch()
    ports = f"--port={free_port()}", f"--rest_api_port={(busy := free_port())}"
    cures = {
        exports.path("affine", 1): "is a SavedModel, not a folder of versions. Move",
        tmp_path / "none": "Check the path",
        tmp_path / "model.keras": "tenserve publish",
        tmp_path / "old.h5": "tenserve publish",
    }
    for path, cure in cures.items():
        result = tenserve("serve", *ports, f"--model_base_path={path}")
        assert (result.returncode, cure in result.stderr) == (255, True), result.stderr
    with socket.create_server(("127.0.0.1", busy)):
        result = tenserve("serve", *ports, f"--model_base_path={tmp_path}")
    assert (result.returncode, "choose another --rest_api_port" in result.stderr) == (255, True)
    assert "Did you mean --port" in tenserve("serve", "--prot=1").stderr


def test_it_keeps_to_itself(tmp_path, table_flag):
    """Beside another server, in a folder whose names shadow ours, with RAY_ADDRESS set."""
    (tmp_path / "serving.py").write_text("raise SystemExit")
    (tmp_path / "deployments").mkdir()
    (tmp_path / "deployments/__init__.py").write_text("raise SystemExit")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    env = {
        "HOME": str(home),
        "RAY_ADDRESS": f"127.0.0.1:{free_port()}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    strace = (
        program("strace"),
        "-D",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect",
        "-o",
        trace,
    )
    with Server(tmp_path, table_flag) as other:
        with Server(tmp_path, table_flag, wrapper=strace, env=env) as server:
            server.wait_for("t", 1), other.wait_for("t", 1)
            sockets = [each for process in server.processes() for each in process.net_connections()]
            listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
            assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
            assert not [
                p
                for p in server.processes()
                if any("tensorflow" in m.path for m in p.memory_maps())
            ]
        assert other.predict("t", [3]).json() == {"predictions": [{"values": 4.0, "found": True}]}
    calls = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
    assert calls
    assert not [line for line in calls if "127.0.0.1" not in line and '"::1"' not in line]
    assert not list(home.iterdir())
    assert len(server.log().splitlines()) < 12


def test_a_signal_lets_accepted_calls_finish(exports, tmp_path):
    exports.publish(tmp_path / "m/1", "tool")
    server = Server(
        tmp_path, "--model_name=m", "--model_base_path=m", "--file_system_poll_wait_seconds=0"
    )
    with server, ThreadPoolExecutor() as pool:
        server.wait_for("m", 1)
        processes, call = server.processes(), pool.submit(server.predict, "m", [4.0], "wait")
        gateway = psutil.Process(server.admin()["gateways"][0]["pid"])
        until(
            lambda: any(
                each.status == "ESTABLISHED" and each.laddr.port == server.rest_port
                for each in gateway.net_connections()
            )
        )
        server.process.send_signal(signal.SIGINT)
        until(lambda: not is_open(server.rest_port))
        assert not call.done()
        assert call.result().json() == {"predictions": [4.0]}
        assert server.process.wait(60) == 0
    assert all_gone(processes)


def test_nothing_outlives_a_kill_and_a_restart_works(tmp_path, table_flag):
    server = Server(
        tmp_path,
        table_flag,
        f"--grpc_socket_path={tempfile.gettempdir()}/tenserve-{os.getpid()}.sock",
    )
    for victim in ("tenserve", "raylet"):
        with server:
            server.wait_for("t", 1)
            processes = server.processes()
            folder = Path(processes[1].cwd())
            next(process for process in processes if process.name() == victim).kill()
            assert server.process.wait(60) != 0
            until(lambda: all_gone(processes) and not folder.exists(), 20)
    assert "its Ray died" in server.log()


def test_a_gateway_that_serve_gave_up_on_is_started_again(tmp_path, table_flag):
    (tmp_path / "sitecustomize.py").write_text(
        f"import gc, os\ngc.set_threshold = lambda *a: a[0] == 20_000 and os.stat('{tmp_path}/ok')"
    )
    with Server(tmp_path, table_flag, env={"PYTHONPATH": str(tmp_path)}) as server:
        until(lambda: ".gateway-" in server.log())
        (tmp_path / "ok").touch()
        server.wait_for("t", 1)


def test_the_images_entry_point_under_a_containers_conditions(exports):
    """User 1000, PID 1, no home, 64 MB of /dev/shm, a read-only model, and ports that wait."""
    if subprocess.run(
        [program("unshare"), "-pfm", "unshare", "-U", "true"], capture_output=True
    ).returncode:
        pytest.skip("namespaces are not allowed")
    folder = Path(tempfile.mkdtemp())
    (folder / "models/half").mkdir(parents=True)
    (folder / "token").write_text("secret")
    setup = (
        "mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -t tmpfs tmpfs $TMPDIR"
        " && mount --bind -o ro $MODEL_BASE_PATH $MODEL_BASE_PATH"
        " && shift && exec unshare --map-user=1000 --map-group=1000"
        f' {REPOSITORY}/docker-entrypoint.sh "$@"'
    )
    wrapper = "unshare", "-pfm", "--mount-proc", "--kill-child", "sh", "-c", setup, "sh"
    env = {
        "MODEL_NAME": "half",
        "MODEL_BASE_PATH": f"{folder}/models",
        "HOME": "/nonexistent",
        "TENSERVE_IMAGE": "1",
        "TMPDIR": "/mnt",
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }
    server = Server(
        folder,
        "--host=127.0.0.1",
        "--from_the_future=1",
        "--admin_token_file=token",
        command=["unused"],
        wrapper=wrapper,
        env=env,
    ).start()
    try:
        until(lambda: "The ports open when these have a version available: half" in server.log())
        assert not is_open(server.port)
        exports.publish(folder / "models/half/1", "affine", 1)
        assert server.wait_until_open().predict("half").json() == {"predictions": [2.0]}
        until(lambda: "Entering the event loop" in server.log())
        assert "Unknown flag --from_the_future" in server.log()
        promote = "promote", "half", "--version=1", f"--token_file={folder}/token"
        assert "--state_dir" in server.command(*promote).stderr
        psutil.Process(server.process.pid).children()[0].terminate()
        assert server.process.wait(60) == 0
    finally:
        server.process.kill()
        print(server.log())
        shutil.rmtree(folder)
