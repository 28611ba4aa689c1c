"""Admin writes and restarts, with real state files."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.config.server import ServerConfig
from serving.config.settings import read_settings
from serving.core.record import Rejection
from serving.lifecycle import snapshot
from serving.lifecycle.fleet import Fleet
from serving.sources import records
from serving.storage import open_store, write_atomically
from serving.watcher import record_store
from tests.support import stores
from tests.support.inprocess import InProcess
from tests.support.models import write_table
from tests.support.server import REPOSITORY, Traffic, until


def table(folder, *versions, **settings):
    for version in versions:
        write_table(folder / f"m/{version}", version)
    return {"name": "m", "base_path": folder / "m", "model_platform": "lookup_table"} | settings


def serves(server, name="m"):
    return server.predict(name, [0]).version


def test_available_means_answering(tmp_path):
    with InProcess(tmp_path, table(tmp_path, 1)) as server:
        for version in range(2, 8):
            table(tmp_path, version)
            while (version, "AVAILABLE") not in [
                (v["version"], v["state"]) for v in server.admin("m")["versions"]
            ]:
                pass
            assert serves(server) == version


def test_a_rollback_returns_when_the_calls_have_moved_or_says_why_not(tmp_path):
    with InProcess(tmp_path, table(tmp_path, 1, 2, 3)) as server:
        server.wait_for("m", 3)
        assert (server.command("rollback", "m").returncode, serves(server)) == (0, 2)
        (tmp_path / "m/1/table.npz").write_text("junk")
        failed = server.command("rollback", "m")
        assert (failed.returncode, "Version 2 still serves" in failed.stderr) == (1, True)
        assert "table.npz" in failed.stderr


def test_a_rollback_works_from_the_nodes_files_while_the_store_is_away(tmp_path, monkeypatch):
    with stores.s3_server() as port:
        relay = stores.Relay(port)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        open_store("s3://away")[0].mkdir("away")

        def upload(version):
            data = (
                write_table(tmp_path / str(version), version) / f"{version}/table.npz"
            ).read_bytes()
            write_atomically(f"s3://away/m/{version}/table.npz", data)

        upload(1)
        model = table(tmp_path) | {"base_path": "s3://away/m"}
        with InProcess(tmp_path, model, state_dir="s3://away/state") as server:
            server.wait_for("m", 1)
            upload(2)
            until(lambda: server.states("m") == {2: "AVAILABLE", 1: "END"})
            relay.down = True
            server.wait_for_warning("m", "Cannot list")
            reply = server.decide("m", "rollback")
            assert (reply.status, serves(server)) == (200, 1)
            assert "--state_dir" in " ".join(reply.json()["warnings"])
            relay.down = False
            until(lambda: not server.admin("m")["warnings"])
            assert (
                records.read_record(
                    records.record_url("s3://away/state", "m", "s3://away/m")
                ).promoted
                == 1
            )
        relay.close()


def test_two_servers_share_a_state_folder(tmp_path):
    model = table(tmp_path, 1, 2)
    with (
        InProcess(tmp_path, model) as one,
        InProcess(tmp_path, model) as two,
        ThreadPoolExecutor() as pool,
    ):
        one.wait_for("m", 2), two.wait_for("m", 2)
        label = pool.submit(two.decide, "m", "label", label="old", version=2)
        assert (one.decide("m", "rollback").status, label.result().status) == (200, 200)
        until(lambda: serves(two) == 1 and one.admin("m")["labels"] == {"old": 2})
    with InProcess(tmp_path, model) as server:
        server.wait_for("m", 1, 2)
        assert (serves(server), serves(server, "m/labels/old")) == (1, 2)


def test_a_verdict_that_comes_during_an_admin_write_is_kept(tmp_path, monkeypatch):
    writing, go = threading.Event(), threading.Event()

    def slowly(*arguments):
        writing.set()
        go.wait()
        return records.update_record(*arguments)

    async def reject():
        edit = lambda record: record.rejected.update({9: Rejection("errors", 0, "f")})  # noqa: E731
        server.watcher._controller.edit_record("m", edit)

    monkeypatch.setattr(record_store, "update_record", slowly)
    with InProcess(tmp_path, table(tmp_path, 1)) as server, ThreadPoolExecutor() as pool:
        server.wait_for("m", 1)
        label = pool.submit(server.decide, "m", "label", label="a", version=1)
        writing.wait()
        server.call(reject())
        go.set()
        assert label.result().status == 200
        (path,) = tmp_path.glob("state/m-*.json")
        stored = json.loads(path.read_text())
    assert (list(stored["rejected"]), list(stored["labels"])) == (["9"], ["a"])


def test_a_decision_that_cannot_be_stored_is_not_applied(tmp_path):
    with InProcess(tmp_path, table(tmp_path, 1)) as server:
        server.wait_for("m", 1)
        (tmp_path / "state").touch()
        assert server.decide("m", "label", label="a", version=1).status == 503
        assert server.admin("m")["labels"] == {}


@pytest.mark.parametrize("change", [{"release": "2"}, {"max_queued_requests": 99}, {}], ids=str)
def test_a_new_watcher_replaces_only_what_changed_and_no_call_fails(tmp_path, change):
    with InProcess(tmp_path, table(tmp_path, 1)) as server:
        server.wait_for("m", 1)
        before = set(server.apps)
        with Traffic(server, "m", table=True, pause=0.001) as traffic:
            traffic.sees(1)
            server.start_watcher(**change)
            kept = 0 if "release" in change else 1 if change else 2
            until(lambda: len(server.apps) == 2 and len(before & server.apps.keys()) == kept)
            traffic.sees(1, 200)
        assert len(before & server.apps.keys()) == kept


def test_a_touch_or_litter_reloads_nothing(tmp_path, exports):
    base = exports.publish(tmp_path / "m/1", "tool", 1, "counts")
    with InProcess(tmp_path, {"name": "m", "base_path": base}) as server:
        server.wait_for("m", 1)
        assert server.predict("m", [0], "add").json() == {"predictions": [1]}
        stamp = server.watcher._controller.entries["m"].listing.found[1].stamp
        (base / "1/saved_model.pb").touch()
        (base / "1/.DS_Store").touch()
        shutil.copy(
            exports.path("tool", 1, "counts") / "variables/variables.index", base / "1/variables"
        )
        until(lambda: server.watcher._controller.entries["m"].listing.found[1].stamp != stamp)
        assert server.decide("m", "label", label="a", version=1).status == 200  # Some ticks pass.
        assert server.predict("m", [0], "add").json() == {"predictions": [2]}
        assert server.log().count("loading from") == 1


def test_a_snapshot_of_format_1_opens_whole():
    data = (REPOSITORY / "tests/fixtures/snapshot-format-1.msgpack").read_bytes()
    settings = read_settings(ServerConfig(models=(), state_dir="/state"))
    controller, _ = snapshot.restore(data, settings, Fleet("app", "next"), 0)
    controller.tick(0)
    routes = controller.table.models["m"]
    assert (routes.default, routes.labels, routes.experiment.route.version) == (1, {"stable": 1}, 2)
    assert routes.versions[1].replicas
    with pytest.raises(ValueError, match="format 2"):
        snapshot.restore(data.replace(b"format\x01", b"format\x02", 1), settings, Fleet("app"), 0)
