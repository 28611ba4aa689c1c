"""Several gateways on one node."""

from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.core.reports import GatewayReport
from serving.watcher.apps import Apps
from tests.support.inprocess import InProcess
from tests.support.models import write_table
from tests.support.server import until
from tests.support.world import World


@pytest.mark.parametrize(
    ("busy", "room", "cpus", "count"),
    [(0.95, 9, 12, 6), (0.95, 0, 12, 1), (0.6, 9, 12, 1), (0.95, 1, 2, 1)],
)
def test_they_are_added_while_each_is_busy_and_cores_are_idle(busy, room, cpus, count):
    world = World()
    apps, fleet = Apps(world.controller.fleet, world.settings, "node"), world.controller.fleet
    for _ in range(6):
        for name in apps.wanted(0):
            fleet.hear_gateway(GatewayReport(name, 1, True, busy=busy, room=room, cpus=cpus), 0)
    assert len(apps.wanted(0)) == count


def test_they_share_the_clients_and_a_scrape_counts_each_call_once(tmp_path):
    write_table(tmp_path / "m/1", 1)
    model = {"name": "m", "base_path": tmp_path / "m", "model_platform": "lookup_table"}
    with InProcess(tmp_path, model, gateways_per_node=3) as server, ExitStack() as held:

        def gateways():
            return [each for each in server.apps.values() if hasattr(each, "clients")]

        def counted():
            page = server.get("/monitoring/prometheus/metrics").body.decode()
            samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
            names = "tenserve_requests_total", "tenserve_request_seconds_count"
            return [each.value for each in samples if each.name in names]

        def call(connection):
            connection.request("POST", "/v1/models/m:predict", '{"instances": [1]}')
            (reply := connection.getresponse()).read()
            return reply.status, reply.headers["connection"]

        until(
            lambda: server.available("m") and sum(g.clients.has_siblings for g in gateways()) == 3
        )
        connections = [held.enter_context(closing(server.connect())) for _ in range(12)]
        for each in connections:
            each.connect()
        assert {call(each) for each in connections} == {(200, "keep-alive")}
        assert all(each.clients.connections for each in gateways())
        assert [counted() for _ in range(6)] == [[12, 12]] * 6
        for each in gateways():
            server.loop.call_soon_threadsafe(each.clients.shed)
        assert {call(each) for each in connections} == {(200, "keep-alive"), (200, "close")}
