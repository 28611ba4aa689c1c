import numpy as np

from serving.loaders.tensorflow import threads


def test_a_lone_call_takes_the_quickest_way_and_a_full_machine_the_cheapest(monkeypatch):
    clocks = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(threads, "perf_counter", lambda: clocks["wall"])
    monkeypatch.setattr(threads, "thread_time", lambda: clocks["cpu"])
    monkeypatch.setattr(threads, "limit_op_threads", int)

    def way(name, one_thread, **micros):
        def run(_):
            clocks.update({key: clocks[key] + micros[key] / 1e6 for key in clocks})
            return name

        return threads.Way(run, one_thread)

    wide, plain = way("wide", False, wall=100, cpu=100), way("plain", True, wall=200, cpu=200)
    waits = way("waits for the GIL", True, wall=300, cpu=150)
    call = threads.adapt([wide, plain, waits], [plain, waits], cpus=4)
    for calls, expected in (1, "wide"), (2, "plain"), (4, "waits for the GIL"):
        monkeypatch.setattr(threads, "BUSY_THREADS", [None] * calls)
        assert [call([np.zeros(1)]) for _ in range(30)][-1] == expected
