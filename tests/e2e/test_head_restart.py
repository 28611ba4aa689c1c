"""Ray's GCS fault tolerance on a real Redis, under `serve run` and with Serve's proxy on."""

from tests.support import stores
from tests.support.cluster import running_cluster
from tests.support.models import write_table
from tests.support.server import BIN, Traffic, free_port, is_open, program, until


def test_serving_outlasts_a_restart_of_the_gcs(tmp_path):
    port, proxy = free_port(), free_port()
    redis = program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""
    model = {
        "name": "t",
        "base_path": write_table(tmp_path / "t/1", 1),
        "model_platform": "lookup_table",
    }
    with (
        stores.running(redis, port, cwd=tmp_path),
        running_cluster(RAY_REDIS_ADDRESS=f"127.0.0.1:{port}") as cluster,
    ):
        config = cluster.write(
            model, proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": proxy}
        )
        command = BIN / "serve", "run", "--address", cluster.nodes.address, config
        with stores.running(command, cluster.rest_port):
            before = cluster.wait_for_replicas("t", 1, 1)
            assert is_open(proxy)
            with Traffic(cluster, "t", table=True) as traffic:
                cluster.head.kill_gcs_server()
                traffic.sees(1, 200)
                cluster.head.start_gcs_server()
                assert until(lambda: cluster.replicas("t", 1)) == before
                write_table(tmp_path / "t/2", 2)
                traffic.sees(2)
