"""How routing tables reach a gateway."""

import asyncio
from dataclasses import replace

import pytest

from serving.config.server import ServerConfig
from serving.config.settings import Listener
from serving.core.routes import ModelRoutes, Route, Table, VersionStatus
from serving.gateway.cold import Cold

LOADING = ModelRoutes(statuses=(VersionStatus(1, "LOADING"),))
LOADED = ModelRoutes({1: Route("i", 1, "host")}, 1, statuses=(VersionStatus(1, "AVAILABLE"),))
TABLE = Table(1, {"pinned": LOADED, "warm": LOADED}, True, frozenset({"warm", "cold"}))


@pytest.mark.parametrize(
    ("change", "can_wait"),
    [
        pytest.param({"models": TABLE.models | {"cold": LOADING}}, True, id="a load begins"),
        pytest.param({"models": {"pinned": LOADED}}, True, id="an eviction"),
        pytest.param({"models": TABLE.models | {"cold": LOADED}}, False, id="a load ends"),
        pytest.param({"models": TABLE.models | {"warm": replace(LOADED)}}, False, id="a swap"),
        pytest.param({"models": {"warm": LOADED}}, False, id="a pinned model leaves"),
        pytest.param({"on_demand": TABLE.on_demand | {"new"}}, False, id="a new folder"),
        pytest.param({"ready": False}, False, id="readiness"),
    ],
)
def test_only_changes_that_no_call_needs_can_wait(change, can_wait):
    table = replace(TABLE, serial=2, **change)
    changes = table.changes_since(TABLE)
    assert TABLE.after(changes) == table
    assert TABLE.can_wait(changes) is can_wait


def test_a_cold_call_waits_for_its_route_and_not_for_later_tables():
    async def wake(*_, seconds):
        return 9

    async def main():
        cold = Cold(Listener.of(ServerConfig(models=())), wake)
        cold.apply(replace(TABLE, models={"cold": LOADING}))
        call = asyncio.create_task(cold.wait("cold", 0))
        assert not (await asyncio.wait([call], timeout=0.05))[0]
        cold.apply(replace(TABLE, serial=2, models={"cold": LOADED}))
        await asyncio.wait_for(call, 20)

    asyncio.run(main())
