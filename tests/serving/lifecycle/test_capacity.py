from dataclasses import replace

import pytest

from serving.core.reports import GatewayReport, ReplicaReport
from serving.core.routes import Address
from serving.lifecycle.fleet import Cluster
from serving.lifecycle.journal import MAX_LOAD_SERIES, Journal
from tests.serving.lifecycle.test_versions import world_with
from tests.support.world import World


def crowd(count, **flags):
    world = World(**flags)
    world.put(1)
    world.configure_all([{"name": f"m{i}", "base_path": "/m"} for i in range(count)])
    return world.run()


@pytest.mark.parametrize(("models", "hosts"), [(3, 3), (7, 1), (200, 2)])
def test_small_versions_share_once_there_are_many(models, hosts):
    assert len(crowd(models).replicas()) == hosts


def test_a_shared_replica_that_grew_is_replaced_without_a_gap():
    world = crowd(8, shared_replica_growth_bytes=100)
    ((name, host),) = world.controller.fleet.hosts.items()
    (report,) = host.reports()
    world.controller.hear_replica(replace(report, memory=101), world.now)
    assert all(world.run(1).serves(name="m3") == 1 for _ in range(30))
    assert len(world.replicas()) == 1
    assert name not in world.controller.fleet.hosts


@pytest.mark.parametrize(
    ("suspects", "alone", "successor", "sizes"),
    [
        pytest.param(1, False, {"faulted": True}, [1, 7], id="the only one with a call"),
        pytest.param(1, True, {}, [1, 7], id="its call ran alone"),
        pytest.param(2, False, {"faulted": True}, [8], id="one of two"),
        pytest.param(1, False, {}, [8], id="killed from outside"),
        pytest.param(1, False, {"faulted": True, "crashed": {"other"}}, [8], id="during a load"),
    ],
)
def test_only_the_version_that_crashed_a_shared_replica_moves_out(
    suspects, alone, successor, sizes
):
    world = crowd(8)
    for number in range(suspects):
        world.controller.hear_loss(world.route(name=f"m{number}").instance, alone)
    hosts = world.controller.fleet.hosts
    report = ReplicaReport(next(iter(hosts)), Address("next", "node", ""), **successor)
    world.controller.hear_replica(report, world.now)
    world.run()
    assert sorted(len(host.specs) for host in world.controller.fleet.hosts.values()) == sizes


@pytest.mark.parametrize(
    ("called", "loading", "left_out"),
    [
        pytest.param([], ["m1"], {"m1"}, id="a load"),
        pytest.param(["m0"], [], {"m0"}, id="a call"),
        pytest.param(["m0"], ["m1", "m2"], {"m0"}, id="a call, while neighbours load again"),
        pytest.param(["m0"], ["m1", "new"], {"m0", "new"}, id="a call, or a first load"),
    ],
)
def test_the_next_shared_replica_loads_all_but_the_culprits(called, loading, left_out):
    world = crowd(8)
    names = [*(f"m{i}" for i in range(8)), "new"]
    world.configure_all([{"name": name, "base_path": "/m"} for name in names])
    (host,) = world.controller.fleet.hosts.values()
    while len(host.specs) < len(names):
        world.run(1)
    instances = {spec.model: key for key, spec in host.specs.items()}
    for name in called:
        world.controller.hear_loss(instances[name], alone=True)
    crashed = frozenset(instances[name] for name in loading)
    report = ReplicaReport(host.name, Address("next", "node", ""), crashed=crashed, faulted=True)
    orders = world.controller.hear_replica(report, world.now)
    assert {spec.model for spec in orders.load.values()} == set(names) - left_out


def test_a_loss_that_its_replica_outlived_is_not_held_against_a_version():
    world = crowd(8)
    world.controller.hear_loss(world.route(name="m0").instance, alone=False)
    (host,) = world.run(1).controller.fleet.hosts.values()
    report = ReplicaReport(host.name, Address("next", "node", ""), faulted=True)
    assert len(world.controller.hear_replica(report, world.now).load) == 8


@pytest.mark.parametrize(
    ("content", "config", "replicas", "share"),
    [
        ("good", {}, 4, 0.01),
        ("good", {"replicas": 2, "resources": {"gpus": 0.5}}, 2, 0.5),
        ("good", {"resources": {"gpus": 0}}, 1, 0),
        ("stateful", {}, 1, 0.01),
        ("stateful", {"replicas": 3}, 3, 0.01),
    ],
)
def test_use_of_four_gpus(content, config, replicas, share):
    (host,) = world_with({1: content}, {"gpus": 4}, **config).controller.fleet.hosts.values()
    assert (host.count, host.resources.gpus) == (replicas, share)


@pytest.mark.parametrize(("content", "ends_on"), [("good", 2), ("broken", 1)])
def test_a_swap_on_full_gpus_goes_replica_by_replica(content, ends_on):
    world = world_with(
        {1: "good"}, {"gpus": 3, "max_num_load_retries": 0}, replicas=3, resources={"gpus": 1}
    )
    world.put(2, content)
    assert all(world.run(1).serves() for _ in range(200))
    assert len(world.controller.table.models["m"].versions[ends_on].replicas) == 3
    assert world.replicas() == [3]


def test_shared_replicas_use_the_gpu_but_for_models_that_decline_it():
    world = World(gpus=1)
    world.put(1)
    models = [{"name": f"m{i}", "base_path": "/m"} for i in range(8)]
    world.configure_all([*models, {"name": "m", "base_path": "/m", "resources": {"gpus": 0}}])
    hosts = world.run().controller.fleet.hosts.values()
    assert {len(host.specs): host.resources.gpus for host in hosts} == {8: 0.01, 1: None}


@pytest.mark.parametrize(("config", "replicas"), [({}, [1]), ({"resources": {"gpus": 0.5}}, [])])
def test_a_gpu_that_tensorflow_cannot_use(config, replicas):
    world = World(gpus=4)
    world.has_cuda = False
    world.put(1)
    world.configure(**config)
    shown = world.run().view()
    assert (world.replicas(), "pip install 'tenserve[gpu]'" in str(shown)) == (replicas, True)
    assert shown["versions"][0]["device"] == "CPU" * len(replicas)


def test_the_gpus_of_a_removed_model_go_to_the_others():
    world = crowd(2, gpus=4)
    assert world.replicas() == [2, 2]
    world.configure_all([{"name": "m0", "base_path": "/m"}])
    assert world.run().replicas() == [4]


def test_a_swap_without_room_keeps_the_old_version_and_says_why():
    world = world_with({1: "good"}, {"gpus": 1}, resources={"gpus": 1})
    world.put(2)
    assert world.run(2000).serves() == 1
    assert world.view()["warnings"] == ["version 2 waits for a node with room for gpus: 1.0."]


@pytest.mark.parametrize("gpus", [1, 2], ids=["waits for room", "loads"])
def test_calls_are_shielded_from_a_load_only_for_a_while(gpus):
    world = world_with({1: "good"}, {"gpus": gpus}, resources={"gpus": 1})
    world.put(2)
    for seconds, shielded in ((2, True), (60, False)):
        assert (world.run(seconds).controller.loaders(world.now) is not None) == shielded


def test_autoscaling_follows_the_calls():
    world = world_with({1: "good"}, replicas={"min": 0, "max": 4, "scale_down_seconds": 30})
    for calls, seconds, replicas in [
        (9, 2, [3]),
        (99, 2, [4]),
        (1, 20, [4]),
        (1, 60, [1]),
        (0, 40, []),
        (1, 2, [1]),
    ]:
        world.calls = calls
        assert world.run(seconds).replicas() == replicas
        assert world.states() == {1: "AVAILABLE"}


def test_the_last_replica_goes_with_its_node():
    world = world_with({1: "good"}, {"gpus": 1}, resources={"gpus": 1})
    controller = world.controller
    controller.hear_cluster(Cluster(controller.fleet.cluster.apps, {}, (), frozenset({"node"})))
    controller.tick(world.now + 60)
    assert world.route().replicas == ()
    assert "waits for a node with room" in world.view()["warnings"][0]


def test_a_deleted_gateway_holds_up_no_drain():
    world = world_with({1: "good"})
    world.put(2)
    world.run(5).controller.hear_gateway(GatewayReport("old", 0), world.now)
    world.controller.hear_cluster(Cluster(world.controller.fleet.cluster.apps | {"old"}))
    assert world.run(8).states()[1] == "END"


def test_the_load_counters_are_bounded():
    journal = Journal()
    for version in range(MAX_LOAD_SERIES + 9):
        journal.count_load(f"/m/{version}", 1.0)
    assert len(journal.loads) == len(journal.load_micros) == MAX_LOAD_SERIES
    assert next(iter(journal.load_micros)) == "/m/9"


@pytest.mark.parametrize(
    ("content", "settings", "most"),
    [("good", {}, 8), ("stateful", {}, 1), ("good", {"replicas": 1}, 1)],
)
def test_replicas_are_added_while_python_limits_them_and_cores_are_idle(content, settings, most):
    world = World()
    world.put(1, content)
    world.configure(**settings)
    world.calls = 50
    assert world.run(30).replicas() == [1]
    world.room = 5
    assert world.run(60).replicas() == [most]
    world.room = 0
    world.put(2, content)
    assert (world.run(200).replicas(), world.serves()) == ([most], 2)
    world.calls = 0
    assert world.run(400).replicas() == [1]
