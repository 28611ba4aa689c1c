"""Versions, labels and reloads on one server, under traffic."""

import os
import platform
import re
import shutil
import signal
import tomllib
import zipfile
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from tensorflow_serving.apis import model_management_pb2, model_service_pb2_grpc

from deployments.environment import token_file
from serving.engine.warmup import WARMUP_FILE
from serving.storage import open_store
from tests.support import stores
from tests.support.models import write_table
from tests.support.server import (
    REPOSITORY,
    Server,
    Traffic,
    grpc_predict,
    tenserve,
    until,
    write_config,
)


class Site(Server):
    """A server whose models a test replaces by editing the polled config file."""

    def __init__(self, folder, *flags, **options):
        self.config = write_config(
            folder / "models.json", [{"name": "first", "base_path": folder / "first"}]
        )
        polls = "--model_config_file_poll_wait_seconds=0.3", "--file_system_poll_wait_seconds=0.3"
        super().__init__(folder, f"--model_config_file={self.config}", *polls, *flags, **options)

    def serve(self, name, **settings):
        write_config(self.config, [{"name": name, "base_path": self.folder / name} | settings])


@pytest.fixture(scope="module")
def relay():
    with stores.s3_server() as port:
        relay = stores.Relay(port)
        yield relay
        relay.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory, relay):
    folder = tmp_path_factory.mktemp("site")
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
        "PYTHONPATH": str(install_plugin(folder)),
    }
    with Site(folder, "--max_num_load_retries=0", "--load_timeout_seconds=30", env=env) as site:
        yield site.wait_until_open()


def install_plugin(folder):
    """The example plug-in, and a loader that misbehaves, as pip would lay them out."""
    packages = shutil.copytree(REPOSITORY / "examples/plugin", folder / "packages")
    shutil.copy(REPOSITORY / "tests/support/faulty_loader.py", packages)
    (packages / "plugin-1.dist-info").mkdir()
    (packages / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    groups = tomllib.loads((packages / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["tenserve.loaders"]["faulty"] = "faulty_loader:FaultyLoader"
    lines = [
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in names.items())
        for group, names in groups.items()
    ]
    (packages / "plugin-1.dist-info/entry_points.txt").write_text("".join(lines))
    return packages


def test_swap_half_copy_and_fall_back(site, exports):
    base = exports.publish(site.folder / "swap/1", "affine", 1)
    site.serve("swap")
    site.wait_for("swap", 1)
    old = site.replicas("swap", 1)[0]["pid"]
    with Traffic(site, "swap") as traffic:
        (base / "2").mkdir()
        shutil.copy(exports.path("affine", 2) / "saved_model.pb", base / "2")
        site.wait_for_warning("swap", "variables/variables.index is missing")
        shutil.copytree(exports.path("affine", 2) / "variables", base / "2/variables")
        traffic.sees(2)
        until(lambda: site.states("swap") == {2: "AVAILABLE", 1: "END"})
        until(lambda: not os.path.exists(f"/proc/{old}"))
        shutil.rmtree(base / "2")
        site.wait_for("swap", 1)
        traffic.sees(1)
        shutil.rmtree(base)
        site.wait_for_warning("swap", "keeps serving")
        traffic.sees(1)
    until(lambda: site.log().count("swap: Found no folder") == 1)


def has_short_slices(pid):
    return bool(re.search(r"se\.slice +: +100000$", Path(f"/proc/{pid}/sched").read_text(), re.M))


def test_ray_makes_way_for_calls_only_during_a_load(site, exports):
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    has_slices = kernel >= (6, 12) and Path("/proc/self/sched").exists()
    allowed = os.sched_getaffinity(0)
    (raylet,) = (each for each in site.processes() if each.name() == "raylet")
    exports.publish(site.folder / "later/1", "affine", 1)
    site.serve("later")
    site.wait_for("later", 1)
    until(lambda: os.sched_getaffinity(raylet.pid) == allowed)
    gateway = site.admin()["gateways"][0]["pid"]
    exports.publish(site.folder / "later/2", "affine", 2)
    until(lambda: len(raylet.cpu_affinity()) == max(len(allowed) - 1, 1))
    until(lambda: not has_slices or has_short_slices(gateway))
    site.wait_for("later", 2)
    assert os.sched_getaffinity(site.replicas("later", 2)[0]["pid"]) == allowed
    until(lambda: os.sched_getaffinity(raylet.pid) == allowed)
    serving = gateway, site.replicas("later", 2)[0]["pid"]
    until(lambda: not (has_slices and any(map(has_short_slices, serving))))


def test_a_label_waits_for_a_corrupt_version_to_be_repaired(site, exports):
    base = exports.publish(site.folder / "label/1", "affine", 1)
    site.serve("label", version_labels={"stable": 1})
    site.wait_for("label", 1)
    with Traffic(site, "label/labels/stable") as traffic:
        draft = shutil.copytree(exports.path("affine", 2), base / "draft")
        data = "variables/variables.data-00000-of-00001"
        (draft / data).write_bytes(bytes((draft / data).stat().st_size))
        draft.rename(base / "2")
        site.serve("label", version_labels={"stable": 2})
        until(lambda: site.states("label") == {2: "END", 1: "AVAILABLE"})
        assert "Checksum" in site.version("label", 2)["reason"]
        site.wait_for_warning("label", "label stable stays on version 1")
        shutil.copy(exports.path("affine", 2) / data, base / "2" / data)
        traffic.sees(2)


def test_a_failed_warmup_is_in_the_metrics(site, exports):
    draft = shutil.copytree(exports.path("affine", 2), site.folder / "draft-of-cold")
    (draft / WARMUP_FILE).parent.mkdir()
    (draft / WARMUP_FILE).write_bytes(b"junk")
    base = exports.publish(site.folder / "cold/1", "affine", 1)
    draft.rename(base / "2")
    site.serve("cold")
    site.wait_for("cold", 1)
    for version, status in ((1, "OK"), (2, "DATA_LOSS")):
        line = f'warmup_latency_count{{model_path="{base}/{version}",status="{status}"}} 1.0'
        until(lambda line=line: line in site.get("/monitoring/prometheus/metrics").body.decode(), 9)


def test_a_changed_asset_is_a_swap(site, exports):
    base = exports.publish(site.folder / "words/1", "vocabulary")
    site.serve("words", isolation="shared")
    site.wait_for("words", 1)
    (base / "1/assets/words.txt").write_text("c\n")
    until(lambda: site.predict("words", ["c"]).json()["predictions"] == [0])


def test_a_bad_config_changes_nothing(site):
    write_table(site.folder / "kept/1", 1)
    site.serve("kept", model_platform="lookup_table")
    site.wait_for("kept", 1)
    with Traffic(site, "kept", table=True) as traffic:
        for text, said in [
            ("", "empty"),
            ('{"models": [', "not valid JSON"),
            ('{"modles": []}', "Did you mean"),
        ]:
            site.config.write_text(text)
            until(lambda: said in " ".join(site.admin()["warnings"]))
            traffic.sees(1)
    assert b"tenserve_rejected_reloads_total 3" in site.get("/monitoring/prometheus/metrics").body


def test_a_version_too_large_for_memory_is_refused(site, exports):
    base = exports.publish(site.folder / "large/1", "affine", 1)
    site.serve("large", isolation="shared")
    site.wait_for("large", 1)
    with Traffic(site, "large") as traffic:
        draft = shutil.copytree(base / "1", base / "draft")
        os.truncate(
            draft / "variables/variables.data-00000-of-00001", psutil.virtual_memory().total
        )
        draft.rename(base / "2")
        until(lambda: "unload_first" in site.version("large", 2)["reason"])
        traffic.sees(1)


def test_resources_that_ray_refuses_fail_only_their_model(site):
    table = {"base_path": write_table(site.folder / "odd/1", 1), "model_platform": "lookup_table"}
    odd = table | {"name": "odd", "resources": {"cpus": 0.00001}}
    write_config(site.config, [odd, table | {"name": "usual"}])
    site.wait_for("usual", 1)
    until(lambda: "0.0001" in site.version("odd", 1)["reason"])


def test_s3_with_an_outage(site, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
    open_store("s3://bucket")[0].mkdir("bucket")

    def publish(number):
        export = write_table(tmp_path / str(number), number) / str(number)
        result = tenserve("publish", export, "s3://bucket/t", "--model_platform=lookup_table")
        assert result.stdout == f"Published version {number} to s3://bucket/t\n", result.stderr

    publish(1)
    site.serve("remote", base_path="s3://bucket/t", model_platform="lookup_table")
    site.wait_for("remote", 1)
    with Traffic(site, "remote", table=True) as traffic:
        relay.cut_on, relay.spared = b"GET /bucket/t/2/table.npz", 1  # The watcher reads it first.
        publish(2)
        site.wait_for_warning("remote", "Cannot list")
        until(lambda: "remote version 2: failed to load" in site.log())
        relay.cut_on, relay.down = None, False
        traffic.sees(2)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in site.log()


def test_the_example_plugin(site):
    with zipfile.ZipFile(site.folder / "lines.zip", "w") as archive:
        archive.writestr("3/line.json", '{"slope": 2, "offset": 1}')
    site.serve("line", base_path=f"bundle://{site.folder}/lines.zip", model_platform="line")
    site.wait_for("line", 3)
    assert site.predict("line", [4]).json() == {"predictions": [9.0]}


def faulty(base, number, fault=""):
    (write_table(base / "next", number) / "next/fault").write_text(fault)
    (base / "next").rename(base / str(number))


def test_loads_that_crash_or_never_end(site):
    for name in ("crash", "hang"):
        faulty(site.folder / name, 1), faulty(site.folder / name, 2, name)
    write_config(
        site.config,
        [
            {"name": n, "base_path": site.folder / n, "model_platform": "faulty"}
            for n in ("crash", "hang")
        ],
    )
    for name, reason in (("crash", "process died"), ("hang", "still loading after 30 s")):
        site.wait_for(name, 1)
        assert reason in site.version(name, 2)["reason"]


def test_versions_that_crash_a_shared_replica_move_out(site):
    names = "calm", "on_call", "on_load"
    for name in names:
        faulty(site.folder / name, 1, "crash on 13" * (name == "on_call"))
    crashes = site.log().count("A replica of")
    write_config(
        site.config,
        [
            {
                "name": n,
                "base_path": site.folder / n,
                "model_platform": "faulty",
                "isolation": "shared",
            }
            for n in names
        ],
    )
    for name in names:
        site.wait_for(name, 1)
    with Traffic(site, "calm", table=True) as traffic:
        faulty(site.folder / "on_load", 2, "crash")
        until(lambda: "process died" in site.version("on_load", 2)["reason"])
        traffic.sees(1)
    assert all(site.predict(name, [2]).status == 200 for name in names)  # None is still loading.
    assert site.predict("on_call", [13]).status == 503
    until(lambda: not site.version("on_call", 1)["shared"])
    assert site.predict("calm", [2]).status == 200
    assert site.version("calm", 1)["shared"] and site.version("on_load", 1)["shared"]
    until(lambda: "on_call version 1: may have crashed" in site.log())
    assert site.log().count("A replica of") == crashes + 2


def test_an_exception_in_a_plugin_leaves_a_traceback_but_no_payload(site):
    faulty(site.folder / "raises", 1, "raise on 13"), faulty(site.folder / "raises", 2, "raise")
    site.serve("raises", model_platform="faulty", isolation="shared")
    site.wait_for("raises", 1)
    assert site.predict("raises", [13]).status == 500
    until(lambda: "in faulty_run" in site.log() and 'raise KeyError("at load")' in site.log())
    assert "payload 13000" not in site.log()


def test_a_call_that_crashes_its_batch_fails_alone(site):
    faulty(site.folder / "poison", 1, "crash on 13")
    site.serve("poison", model_platform="faulty", batching={"batch_timeout_micros": 100_000})
    site.wait_for("poison", 1)
    with Traffic(site, "poison", table=True, threads=6, pause=0) as traffic:
        traffic.sees(1, 50)
        assert site.predict("poison", [13]).status == 503
        traffic.sees(1, 50)


def test_a_replica_whose_runs_never_end_is_replaced(site):
    faulty(site.folder / "stuck", 1, "hang on 13")
    site.serve("stuck", model_platform="faulty", max_concurrency=2)
    site.wait_for("stuck", 1)
    before = site.replicas("stuck", 1)[0]["pid"]
    with site.channel() as channel:
        for _ in range(2):
            with pytest.raises(grpc.RpcError):
                grpc_predict(channel, "stuck", np.array([13]), name="keys", timeout=0.3)
    until(lambda: "runs do not end" in site.log())
    assert site.predict("stuck", [2]).status == 200
    until(lambda: not psutil.pid_exists(before))


def reload(server, models, metadata=(), **fields):
    entries = [
        {"model_platform": "lookup_table"} | model | {"base_path": str(model["base_path"])}
        for model in models
    ]
    request = model_management_pb2.ReloadConfigRequest(
        config={"model_config_list": {"config": entries}}, **fields
    )
    with server.channel() as channel:
        return model_service_pb2_grpc.ModelServiceStub(channel).HandleReloadConfigRequest(
            request, timeout=90, metadata=metadata
        )


def test_the_reload_rpc_applies_whole_or_not_at_all(tmp_path):
    a, b, broken = (
        {"name": n, "base_path": write_table(tmp_path / "models" / n / "1", 1)} for n in "abc"
    )
    (broken["base_path"] / "1/table.npz").write_text("junk")
    far = {"name": "far", "base_path": write_table(tmp_path / "far/1", 1)}
    config = write_config(tmp_path / "c.json", [a | {"model_platform": "lookup_table"}])
    with Server(tmp_path, f"--model_config_file={config}") as server:
        server.wait_for("a", 1)
        with Traffic(server, "a", table=True):
            for models, metadata, code, text in [
                ([b, broken], (), "UNKNOWN", "c did not load"),
                ([b | {"base_path": tmp_path / "models/none"}], (), "UNKNOWN", "Found no folder"),
                ([a | {"model_platform": "tflite"}], (), "FAILED_PRECONDITION", "platform"),
                ([far], (), "PERMISSION_DENIED", "--reload_roots"),
                (
                    [b],
                    [("x-forwarded-for", "192.0.2.1")],
                    "PERMISSION_DENIED",
                    "--admin_token_file",
                ),
            ]:
                with pytest.raises(grpc.RpcError) as caught:
                    reload(server, models, metadata)
                assert (caught.value.code().name, text in caught.value.details()) == (code, True)
                assert server.predict("b", [1]).status == 404
            (write_table(b["base_path"] / "2", 2) / "2/table.npz").write_text("junk")  # Falls back.
            counter = "/tensorflow/cc/saved_model/load_attempt_count"
            reply = reload(server, [a | {"version_labels": {"x": 1}}, b], metric_names=[counter])
            assert reply.metric[0].int64_value_increase == 2
            assert (
                server.predict("b", [1]).status == server.predict("a/labels/x", [1]).status == 200
            )

            watcher, before = server.admin()["watcher"]["pid"], server.replicas("b", 1)
            os.kill(watcher, signal.SIGKILL)
            until(lambda: server.admin()["watcher"]["pid"] != watcher)
            assert (server.replicas("b", 1), server.admin("a")["labels"]) == (before, {"x": 1})
        token = token_file(server.rest_port).read_text().strip()
        reload(server, [far], [("authorization", f"Bearer {token}")])
        assert [server.predict(name, [1]).status for name in ("far", "a")] == [200, 404]


def test_swaps_return_their_memory(site, exports):
    base = exports.publish(site.folder / "heavy/1", "heavy", 200)
    site.serve("heavy")
    site.wait_for("heavy", 1)

    def settled_memory():
        until(lambda: len(site.titled(":Replica")) == 1)
        # Not PSS, which moves with other users of the same libraries.
        return sum(p.memory_info().rss for p in site.titled(""))

    before = settled_memory()
    for number in range(2, 7):
        shutil.copytree(base / "1", base / "draft", copy_function=os.link).rename(
            base / str(number)
        )
        site.wait_for("heavy", number)
    print("memory", before, after := settled_memory())
    assert after < 1.1 * before
    with site.channel() as channel:
        assert grpc_predict(channel, "heavy", np.float32([1]))[1] == 6
