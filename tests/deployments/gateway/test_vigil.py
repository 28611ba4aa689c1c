import asyncio
import socket

import pytest

from deployments.gateway.lanes import Lane, SocketLane
from deployments.gateway.vigil import Vigil

# Two messages, as (lane, whether it is a lone call, when it is sent in ms).
QUICK = [("a", True, 0), ("a", True, 0.5)]


@pytest.mark.parametrize(
    ("messages", "cpus", "answered", "looks"),
    [
        (QUICK, 2, False, 3),
        (QUICK, 2, True, 0),
        (QUICK, 1, False, 0),
        ([("a", True, 0), ("a", True, 5)], 2, False, 0),
        ([("a", False, 0), ("a", True, 0.5)], 2, False, 0),
        ([("a", True, 0), ("a", False, 0.5)], 2, False, 0),
        ([("b", True, 0), ("a", True, 0.5)], 2, False, 0),
        ([("far", True, 0), ("far", True, 0.5)], 2, False, 0),
    ],
)
def test_only_a_lone_quick_caller_is_polled_for_and_only_for_a_millisecond(
    messages, cpus, answered, looks, monkeypatch, tmp_path
):
    clock = iter(range(900, 9000, 400))  # In microseconds.
    monkeypatch.setattr("deployments.gateway.vigil.monotonic", lambda: next(clock) / 1e6)
    monkeypatch.setattr("serving.machine.cpus", lambda: cpus)
    monkeypatch.chdir(tmp_path)

    async def main():
        lanes = {name: SocketLane(None, name, "s") for name in "ab"} | {"far": Lane(None, "far")}
        vigil = Vigil()
        for name, alone, at in messages:
            lanes[name].sent_at, lanes[name].waiting = at / 1e3, {} if answered else {0: "call"}
            vigil.sent(lanes[name], alone)
        for _ in range(10):
            await asyncio.sleep(0)
        for name in "ab":
            lanes[name].close()

    with socket.create_server("s", family=socket.AF_UNIX):
        asyncio.run(main())
    assert next(clock) == 900 + 400 * looks
