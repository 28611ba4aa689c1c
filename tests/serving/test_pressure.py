from types import SimpleNamespace

import pytest

from serving import machine, pressure


@pytest.mark.parametrize(
    ("needed", "idle_cores", "free", "room", "reads"),
    [(True, 3.5, 1 << 50, 3, 1), (True, 3.5, 0, 0, 1), (True, 0.9, 0, 0, 0), (False, 3.5, 0, 0, 0)],
)
def test_free_memory_is_read_only_for_a_process_that_could_be_added(
    needed, idle_cores, free, room, reads, monkeypatch
):
    clock, seen = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(pressure, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pressure.Room, "_idle_seconds", lambda _: idle_cores * clock.now)
    monkeypatch.setattr(machine, "free_memory", lambda: seen.append(None) or free)
    meter, clock.now = pressure.Room(), 1.0
    assert (meter.read(needed), len(seen)) == (room, reads)
