from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.engine import ledger
from serving.errors import ServingError


def test_loads_side_by_side_cannot_count_on_the_same_memory(tmp_path, monkeypatch):
    free, asked = [100], []
    monkeypatch.setattr("serving.machine.free_memory", lambda: asked.append(1) or free[0])
    monkeypatch.setattr(ledger, "_POLL_SECONDS", 0.001)

    def load(size):
        with ledger.reserved(size, tmp_path):
            free[0] -= size

    with ThreadPoolExecutor() as pool:
        with ledger.reserved(60, tmp_path):
            load(10)
            second, third = pool.submit(load, 60), pool.submit(load, 31)
            while len(asked) < 20:
                assert not (second.done() or third.done())
            free[0] -= 55
        third.result()
        with pytest.raises(ServingError, match="unload_first"):
            second.result()


def test_the_reservation_of_a_process_that_died_does_not_count(tmp_path):
    (tmp_path / f"{1 << 60} dead").touch()
    with ledger.reserved(1, tmp_path):
        assert len(list(tmp_path.glob("* *"))) == 1
