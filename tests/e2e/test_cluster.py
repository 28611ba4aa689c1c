"""A head and two workers with three logical GPUs. The tests run in order, on one cluster."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.test_lifecycle import faulty, install_plugin
from tests.support.cluster import running_cluster
from tests.support.models import write_table
from tests.support.server import (
    BIN,
    REPOSITORY,
    Server,
    Traffic,
    all_gone,
    is_open,
    until,
    write_config,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    packages = install_plugin(tmp_path_factory.mktemp("plugin"))
    with running_cluster(PYTHONPATH=f"{REPOSITORY}:{packages}") as cluster:
        cluster.workers = [cluster.add_worker(num_gpus=2), cluster.add_worker(num_gpus=1)]
        write_table(cluster.home / "t/1", 1)
        cluster.table = {
            "name": "t",
            "base_path": cluster.home / "t",
            "model_platform": "lookup_table",
            "replicas": 2,
            "resources": {"cpus": 0.1},
        }
        cluster.deploy(cluster.table)
        cluster.wait_for_replicas("t", 1, 2)
        yield cluster


def pids(things):
    return {each["pid"] for each in things}


def gateways(cluster):
    return [each for each in cluster.admin()["gateways"] if each["listening"]]


def test_nodes_with_replicas_get_gateways_and_a_new_config_restarts_nothing_else(cluster):
    until(lambda: len(cluster.admin()["gateways"]) == 3)
    replicas, listening = cluster.replicas("t", 1), gateways(cluster)
    assert len({each["node"] for each in replicas}) == 2
    assert {each["gpus"] for each in replicas} == {""}
    other = cluster.table | {"name": "other", "replicas": 1}
    with Traffic(cluster, "t", table=True):
        cluster.deploy(cluster.table)
        cluster.deploy(cluster.table, other)
        cluster.wait_for("other", 1)
    assert (pids(cluster.replicas("t", 1)), gateways(cluster)) == (pids(replicas), listening)


def test_an_upgrade_replaces_every_process_without_a_failed_call(cluster, tmp_path):
    (installed,) = BIN.parent.glob("lib/*/site-packages/tenserve-*.dist-info")
    shutil.copytree(installed, tmp_path / "tenserve-9.dist-info")
    (tmp_path / "tenserve-9.dist-info/METADATA").write_text("Name: tenserve\nVersion: 9\n")
    before = pids(cluster.replicas("t", 1)) | pids(gateways(cluster))
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    with Traffic(cluster, "t", table=True) as traffic:
        cluster.app = {"runtime_env": {"env_vars": {"PYTHONPATH": path}}}
        cluster.deploy(cluster.table)
        until(lambda: not any(map(psutil.pid_exists, before)))
        traffic.sees(1)
    assert (
        psutil.Process(cluster.wait_for_replicas("t", 1, 2)[0]["pid"])
        .environ()["PYTHONPATH"]
        .startswith(str(tmp_path))
    )


def test_python_callers(cluster):
    code = f"""
import asyncio, os
from deployments.client import Model
os.environ["RAY_ADDRESS"] = "{cluster.nodes.address}"
answer = asyncio.run(Model("t").predict({{"keys": [4]}}))
print(answer.version, answer.outputs["values"])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=90).endswith(
        "1 [5.]\n"
    )


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_replica_is_routed_around(cluster, how):
    victim = psutil.Process(cluster.wait_for_replicas("t", 1, 2)[0]["pid"])
    with Traffic(cluster, "t", table=True, threads=4) as traffic:
        traffic.sees(1, 50)
        victim.send_signal(how)
        until(lambda: victim.pid not in pids(cluster.replicas("t", 1)))
        traffic.sees(1, 50)
    assert traffic.slowest < 15
    if how == signal.SIGSTOP:
        victim.kill()


def test_the_controller_and_then_the_watcher_die_mid_swap(cluster):
    cluster.wait_for_replicas("t", 1, 2)
    with Traffic(cluster, "t", table=True) as traffic:
        (controller,) = cluster.processes("ray::ServeController")
        controller.kill()
        until(lambda: set(cluster.processes("ray::ServeController")) - {controller})
        watcher = cluster.admin()["watcher"]["pid"]
        write_table(cluster.home / "t/2", 2)
        until(lambda: cluster.states("t").get(2) == "LOADING")
        os.kill(watcher, signal.SIGKILL)
        traffic.sees(2)
    until(lambda: cluster.states("t") == {2: "AVAILABLE", 1: "END"})
    assert len(cluster.processes("tenserve-t-v")) == 2


def test_autoscaling_from_zero_and_back(cluster):
    faulty(cluster.home / "s", 1, "wait")
    limits = {"min": 0, "max": 2, "target_calls": 2, "scale_down_seconds": 3}
    cluster.deploy(
        {
            "name": "s",
            "base_path": cluster.home / "s",
            "model_platform": "faulty",
            "replicas": limits,
        }
    )
    cluster.wait_for_replicas("s", 1, 0)
    with Traffic(cluster, "s", table=True, threads=1) as trickle:
        trickle.sees(1)
        with Traffic(cluster, "s", table=True, threads=6):
            cluster.wait_for_replicas("s", 1, 2)
        cluster.wait_for_replicas("s", 1, 1)
        until(lambda: len(cluster.processes("tenserve-s-v")) == 1)
    cluster.wait_for_replicas("s", 1, 0)
    until(lambda: len(cluster.admin()["gateways"]) == 1)


def test_a_gateway_comes_back(cluster):
    """It is the only one now. On one machine, another node's would take over its ports."""
    until(lambda: len(cluster.processes(":Gateway")) == 1)
    before = cluster.processes(":Gateway")[0].pid
    gone = pids(cluster.admin()["gateways"])  # One that has just ended may still be listed.
    os.kill(before, signal.SIGKILL)
    until(lambda: pids(gateways(cluster)) - gone - {before})
    assert cluster.predict("s", [1]).version == 1


def test_a_swap_on_full_gpus(cluster):
    write_table(cluster.home / "full/1", 1)
    cluster.deploy(
        cluster.table
        | {
            "name": "full",
            "base_path": cluster.home / "full",
            "replicas": 3,
            "resources": {"gpus": 1},
        }
    )
    cluster.wait_for_replicas("full", 1, 3)
    with Traffic(cluster, "full", table=True) as traffic:
        write_table(cluster.home / "full/2", 2)
        replicas = cluster.wait_for_replicas("full", 2, 3)
        traffic.sees(2)
    assert len({(each["node"], each["gpus"]) for each in replicas}) == 3


def test_a_node_that_freezes_is_routed_around_and_replaced(cluster):
    node = cluster.workers[1]
    assert node.node_id in {each["node"] for each in cluster.replicas("full", 2)}
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    frozen = [raylet, *raylet.children(recursive=True)]
    with Traffic(cluster, "full", table=True, threads=4) as traffic:
        traffic.sees(2, 50)
        for process in frozen:
            process.suspend()
        until(lambda: node.node_id not in {each["node"] for each in cluster.replicas("full", 2)})
        cluster.workers[1] = cluster.add_worker(num_gpus=1, wait=False)
        cluster.wait_for_replicas("full", 2, 3)
    for process in frozen:
        process.kill()
    assert traffic.slowest < 15


def test_with_nothing_set_a_model_gets_every_gpu_and_leaves_room(cluster, exports):
    faulty(cluster.home / "m", 1, "gpu")  # TensorFlow would see that these GPUs are not real.
    model = {"name": "m", "base_path": cluster.home / "m", "model_platform": "faulty"}
    cluster.nodes.remove_node(cluster.workers[1], allow_graceful=True)
    cluster.deploy(model)
    assert sorted(each["gpus"] for each in cluster.wait_for_replicas("m", 1, 2)) == ["0", "1"]
    with Traffic(cluster, "m", table=True) as traffic:
        cluster.add_worker(num_gpus=1, wait=False)
        until(lambda: len({each["node"] for each in cluster.replicas("m", 1)}) == 2, 150)
        cluster.nodes.remove_node(cluster.workers[0], allow_graceful=True)
        cluster.wait_for_replicas("m", 1, 1)
        counter = {
            "name": "count",
            "base_path": exports.publish(cluster.home / "count/1", "tool", 1, "counts"),
        }
        faulty(cluster.home / "m", 2, "gpu")
        cluster.deploy(model, counter)
        traffic.sees(2)
    assert (
        cluster.wait_for_replicas("count", 1, 1)[0]["gpus"]
        == cluster.replicas("m", 2)[0]["gpus"]
        == "0"
    )


def test_a_gpu_that_is_not_there_is_said_in_the_status_and_in_rays_logs(cluster):
    assert cluster.version("count", 1)["device"] == "CPU"
    cluster.wait_for_warning("count", "CUDA")
    logs = cluster.home.glob("ray/session_latest/logs/serve/replica_tenserve_Watcher*")
    assert "count version 1: available" in "".join(path.read_text() for path in logs)


def test_a_call_that_writes_state_is_not_tried_again(cluster):
    (replica,) = cluster.replicas("count", 1)
    with ThreadPoolExecutor() as pool:
        writing, reading = (
            pool.submit(cluster.predict, "count", [3.0], name) for name in ("add", "wait")
        )
        with pytest.raises(TimeoutError):
            writing.result(1.5)
        os.kill(replica["pid"], signal.SIGKILL)
        assert (writing.result().status, reading.result().status) == (503, 200)
    assert cluster.predict("count", [0], "add").json() == {"predictions": [1.0]}


def test_a_drained_node_hands_over_its_replicas(cluster):
    cluster.add_worker(wait=False)
    faulty(cluster.home / "small", 1)
    small = {"name": "small", "base_path": cluster.home / "small", "model_platform": "faulty"}
    cluster.deploy(cluster.table, small | {"isolation": "shared"})
    while (old := cluster.wait_for_replicas("small", 1, 1)[0])["node"] == cluster.head.node_id:
        os.kill(old["pid"], signal.SIGKILL)  # Ray places it anywhere, and a head does not drain.
        until(lambda: old not in cluster.replicas("small", 1))
    cluster.wait_for_replicas("t", 2, 2)

    def nodes():
        replicas = cluster.replicas("t", 2) + cluster.replicas("small", 1)
        return {each["node"] for each in replicas}

    with Traffic(cluster, "t", table=True), Traffic(cluster, "small", table=True) as traffic:
        (cluster.home / "small/closed").touch()
        cluster.drain(old["node"])
        until(lambda: len(cluster.processes("tenserve-shared")) == 2)
        traffic.sees(1, 300)
        assert cluster.replicas("small", 1) == [old]
        (cluster.home / "small/closed").unlink()
        until(lambda: old["node"] not in nodes() and not psutil.pid_exists(old["pid"]))
        traffic.sees(1)
    assert cluster.version("small", 1)["shared"]


def test_removing_the_app_leaves_no_orphan(cluster):
    cluster.deploy()
    until(lambda: not cluster.processes("ray::ServeReplica"))
    assert not is_open(cluster.rest_port)


def test_the_command_joins_a_cluster_and_leaves_it(cluster, tmp_path):
    config = write_config(tmp_path / "c.json", [cluster.table | {"replicas": 1}])
    with Server(
        tmp_path, f"--ray_address={cluster.nodes.address}", f"--model_config_file={config}"
    ) as server:
        server.wait_for("t", 2)
        replicas = cluster.processes("ray::ServeReplica")
    until(lambda: all_gone(replicas))
    assert server.process.returncode == 0
    assert cluster.processes("gcs_server")
