"""--model_root and --load_on_demand. Version N of each model answers x + N."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from serving.core.evidence import Tally
from serving.core.reports import News
from serving.lifecycle import eviction
from serving.storage import open_store
from tests.serving.platforms.test_python import CALLS, code, said
from tests.support import stores
from tests.support.inprocess import InProcess
from tests.support.models import write_onnx, write_python, write_table
from tests.support.server import until
from tests.support.world import World

EACH = 4 << 20  # What a tiny version counts for.


def tables(root, count):
    for number in range(count):
        write_table(root / f"m{number}/1", 1)


def on_demand(folder, room=100, *models, **flags):
    budget = {"load_on_demand": True, "max_loaded_bytes": room * (EACH + 9999)}
    return InProcess(folder, *models, **budget | {"model_root": f"{folder}/root"} | flags)


def version_of(server, name):
    reply = server.predict(name, [0])
    assert reply.status == 200, reply.body
    assert reply.json()["predictions"][0]["values"] == reply.version
    return reply.version


def loaded(server):
    return {each["name"] for each in server.admin()["models"]}


def ready(server):
    until(lambda: server.get("/readyz").status == 200)


def test_each_folder_is_a_model_of_the_platform_that_its_files_tell(tmp_path, exports):
    root = tmp_path / "root"
    tables(root, 2)
    write_onnx(root / "onnx/1", 1)
    exports.publish(root / "saved/1", "affine", 1)
    write_python(root / "code/1", code("return {'y': x}"))
    write_table(root / ".hidden/1", 1)
    (root / "README").touch()
    (root / "m0/tenserve.yaml").write_bytes(b"\xef\xbb\xbfversion_labels:\r\n  Own: 1\r\n")
    configured = {
        "name": "m1",
        "base_path": write_table(tmp_path / "else/7", 7),
        "model_platform": "lookup_table",
    }
    defaults = {"version_labels": {"usual": 1}}
    with InProcess(tmp_path, configured, model_root=str(root), defaults=defaults) as server:
        ready(server)
        found = {
            each["name"]: (each["platform"], each["labels"]) for each in server.admin()["models"]
        }
        assert found == {
            "m0": ("lookup_table", {"Own": 1}),
            "m1": ("lookup_table", {}),
            "onnx": ("onnx", {"usual": 1}),
            "saved": ("tensorflow", {"usual": 1}),
        }
        assert version_of(server, "m1") == 7
        until(lambda: "model.py needs --allow_python_models" in server.log())
        (root / "m0/tenserve.yaml").write_text("")
        server.wait_for_warning("m0", "tenserve.yaml is empty")
        (root / "m0/tenserve.yaml").write_text("replica: 2")
        server.wait_for_warning("m0", "Did you mean replicas?")
        assert version_of(server, "m0/labels/Own") == 1
        write_table(root / "new/2", 2)
        shutil.rmtree(root / "onnx")
        until(lambda: loaded(server) == {"m0", "m1", "saved", "new"})
        root.rename(tmp_path / "away")
        until(lambda: "Cannot read --model_root" in str(server.admin()["warnings"]))
        root.mkdir()
        until(lambda: "has no models" in str(server.admin()["warnings"]))
        server.start_watcher()
        until(lambda: "has no models" in str(server.admin()["warnings"]))
        assert version_of(server, "m0") == 1


def test_settings_written_before_a_version_apply_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr("serving.watcher.root._REREAD_AT_ONCE", 0)  # As among very many models.
    tables(root := tmp_path / "root", 1)
    with InProcess(tmp_path, model_root=str(root)) as server:
        ready(server)
        (root / "m0/tenserve.yaml").write_text("rollout: {}")
        write_table(root / "m0/2", 2)
        states = until(
            lambda: (
                {each["state"] for each in server.admin("m0")["versions"] if each["version"] == 2}
                & {"CANDIDATE", "AVAILABLE"}
            )
        )
        assert (states, version_of(server, "m0")) == ({"CANDIDATE"}, 1)


def test_defaults_outlast_a_restart_of_the_watcher_beside_a_damaged_config(tmp_path):
    tables(tmp_path / "root", 2)
    (file := tmp_path / "c.yaml").write_text("defaults: {version_labels: {usual: 1}}")
    with on_demand(tmp_path, model_config_file=str(file)) as server:
        ready(server)
        assert version_of(server, "m0/labels/usual") == 1
        until(lambda: b"m0" in server.snapshot)
        file.write_text("defaults: {version_l")
        server.start_watcher()
        assert version_of(server, "m1/labels/usual") == 1


def test_a_root_on_s3(tmp_path, monkeypatch):
    tables(tmp_path / "local", 3)
    with stores.s3_server() as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        store = open_store("s3://roots")[0]
        store.mkdir("roots")
        store.put(f"{tmp_path}/local/", "roots/all", recursive=True)
        store.pipe("roots/all/notes.txt", b"x")
        with on_demand(tmp_path, model_root="s3://roots/all") as server:
            ready(server)
            assert (server.admin()["total"], version_of(server, "m2")) == (3, 1)


def test_nothing_loads_until_a_call_and_many_calls_load_once(tmp_path, exports):
    tables(root := tmp_path / "root", 120)
    exports.publish(root / "saved/3", "affine", 3)
    (root / "broken/1").mkdir(parents=True)
    with on_demand(tmp_path) as server, ThreadPoolExecutor(16) as threads:
        ready(server)
        assert (server.available("m1"), server.get("/v2/models/m1/ready").status) == ({1}, 200)
        unloaded = server.get("/v1/models/saved/metadata").json()
        assert server.version("m1", 1)["state"] == "UNLOADED"
        assert server.predict("absent").status == 404
        assert (loaded(server), "loading" in server.log()) == (set(), False)
        write_table(root / "m1/2", 2)
        assert set(threads.map(version_of, [server] * 32, ["m1"] * 32)) == {2}
        assert server.log().count("loading from") == 1
        assert server.predict("m2/versions/5").status == 404
        assert "saved_model.pb is missing" in said(server.predict("broken"))
        assert said(server.predict("saved")) == [4]
        assert server.get("/v1/models/saved/metadata").json() == unloaded
        assert server.get("/v2/models/m3").json()["inputs"][0]["name"] == "keys"
        listed = server.command("status", "--filter=M11").stdout
        assert (listed.count("loads on demand"), "m12" in listed) == (11, False)
        assert "Page 3 of 3, of 122 models" in server.command("status", "--page=3").stdout


def test_a_flood_of_cold_names_evicts_no_hot_stateful_pinned_or_used_model(tmp_path):
    tables(root := tmp_path / "root", 40)
    write_table(root / "t/1", 1)
    write_python(root / "whole/1", CALLS["blocking"], {"t": 1})
    write_python(root / "counter/1", code("self.count += 1; return {'y': [self.count]}", "pass"))
    (root / "m1/tenserve.yaml").write_text("load_on_demand: false\nisolation: shared")
    with (
        on_demand(tmp_path, 88, allow_python_models=True) as server,
        ThreadPoolExecutor(8) as threads,
    ):
        server.wait_for("m1", 1)
        assert [said(server.predict(name)) for name in ("counter", "whole", "whole")] == [
            [1],
            [2],
            [2],
        ]
        assert [version_of(server, "m0") for _ in range(3)] == [1] * 3
        usage = server.watcher._controller.residency.usage
        until(lambda: usage["m0"].calls == 3 and usage["whole"].calls == 2)
        cold = [f"m{number}" for number in range(2, 40)]
        assert set(threads.map(version_of, [server] * 38, cold)) == {1}
        assert loaded(server) >= {"m0", "m1", "t", "whole", "counter"}
        assert len(loaded(server)) <= 11
        assert (server.log().count("m0 version 1: loading"), said(server.predict("counter"))) == (
            1,
            [2],
        )

        def named_in_metrics():
            page = server.get("/metrics").body.decode()
            return {name for name in cold if f'"{name}"' in page or f"/{name}/" in page}

        until(lambda: named_in_metrics() == loaded(server) & set(cold))
        assert set(server.watcher._control.pollers.listed_at()) == loaded(server)


def test_cold_names_that_arrive_together_take_turns_and_evict_no_hot_model():
    hot = eviction.Resident("hot", 8, eviction.Usage(0, 0, calls=2))
    cold = [eviction.Resident(name, 1, eviction.Usage(9, 9), started=False) for name in "abcd"]
    assert eviction.plan([hot, *cold], 10, now=9) == ([], ["a", "b"])


def test_a_model_larger_than_the_budget_is_refused(tmp_path):
    tables(tmp_path / "root", 1)
    with on_demand(tmp_path, max_loaded_bytes=1000) as server:
        ready(server)
        reply = server.predict("m0")
        assert (reply.status, "more than all of --max_loaded_bytes" in said(reply)) == (429, True)


def test_a_configured_model_loads_on_demand_and_keeps_its_rollback(tmp_path):
    for number in (1, 2):
        base = write_table(tmp_path / f"m/{number}", number)
    model = {
        "name": "m",
        "base_path": base,
        "model_platform": "lookup_table",
        "load_on_demand": True,
    }
    with InProcess(tmp_path, model) as server:
        ready(server)
        server.start_watcher()
        assert (loaded(server), server.decide("m", "rollback").status) == (set(), 200)
        server.call(evict(server, "m"))
        until(lambda: not loaded(server))
        assert (server.available("m"), version_of(server, "m")) == ({1}, 1)


async def evict(server, name):
    server.watcher._controller.residency.evict(name)


def test_calls_of_a_zipf_distribution_beside_publishing_and_eviction(tmp_path):
    tables(root := tmp_path / "root", 60)
    newest, chooser = dict.fromkeys(range(60), 1), random.Random(0)
    picks = chooser.choices(range(60), [1 / (n + 1) for n in range(60)], k=800)
    with on_demand(tmp_path, 12) as server, ThreadPoolExecutor(8) as threads:
        ready(server)
        answers = threads.map(lambda number: version_of(server, f"m{number}"), picks)
        for count, (number, version) in enumerate(zip(picks, answers, strict=True)):
            assert version <= newest[number]
            if count % 10 == 0:
                newest[number] += 1
                write_table(root / f"m{number}/{newest[number]}", newest[number])
        assert server.log().count("unloaded") > 60


@pytest.mark.parametrize(("memory", "replaced"), [(300 << 20, False), (900 << 20, True)])
def test_a_shared_replica_that_eviction_left_bloated_is_replaced(memory, replaced):
    world = World()
    world.put(1)
    models = [{"name": f"m{i}", "base_path": "/m", "isolation": "shared"} for i in range(60)]
    world.configure_all(models)
    ((name, host),) = world.run().controller.fleet.hosts.items()
    host.first_memory = 200 << 20
    world.configure_all(models[:2])
    (report,) = world.run().controller.fleet.hosts[name].reports()
    world.controller.hear_replica(replace(report, memory=memory), world.now)
    assert all(world.run(1).serves(name="m1") == 1 for _ in range(30))
    assert (name not in world.controller.fleet.hosts) == replaced


def test_a_busy_model_moves_to_its_own_replica_while_a_quarter_of_the_budget_lasts():
    world = World(max_loaded_bytes=1 << 30, load_on_demand=True)
    world.put(1)
    world.configure_all([{"name": name, "base_path": "/m"} for name in "abc"])
    controller = world.controller
    for config in controller.configs():
        controller.add(config, woken_at=world.now)

    def on_their_own_after(seconds, **rates):
        for _ in range(seconds):
            traffic = {(name, 1): Tally(calls) for name, calls in rates.items()}
            controller.residency.hear(News(traffic=traffic), world.now)
            assert world.run(1).serves(name="a")
        hosts = [host for host in controller.fleet.hosts.values() if not host.shared]
        return {(spec.model, spec.version) for host in hosts for spec in host.specs.values()}

    world.run()
    assert on_their_own_after(60, a=40, b=40) == set()
    assert on_their_own_after(30, a=100, b=40) == {("a", 1)}
    assert on_their_own_after(30, a=100, b=100) == {("a", 1)}
    world.put(2)
    assert on_their_own_after(30, a=100) == {("a", 2)}
    assert controller.loaders(world.now) is None
    controller.residency.admit("c", world.now, held=True)
    assert controller.loaders(world.now)
