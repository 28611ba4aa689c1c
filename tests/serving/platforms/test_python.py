import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from serving.core.routes import ModelSpec
from serving.errors import ServingError
from serving.loaders.python.loader import read_uses
from tests.support.inprocess import InProcess
from tests.support.models import write_python, write_table
from tests.support.server import Traffic, grpc_predict, until

HEAD = """
import asyncio, sys, time, numpy as np
from concurrent.futures import ThreadPoolExecutor
class Model:
    inputs, outputs = {"x": ("float32", [-1])}, {"y": ("float32", [-1])}
    def __init__(self, context):
        self.context, self.count = context, 0
"""


def code(body, declares="stateless = True", kind="def"):
    return f"{HEAD}    {declares}\n    {kind} predict(self, x):\n        {body}\n"


@contextmanager
def serving(folder, *others, wait=True, **models):
    for name, each in models.items():
        write_python(folder / name / "1", *([each] if isinstance(each, str) else each))
    entries = [{"name": n, "base_path": folder / n, "model_platform": "python"} for n in models]
    with InProcess(folder, *entries, *others) as server:
        for name in models if wait else ():
            server.wait_for(name, 1)
        yield server


def said(reply):
    return reply.json().get("error") or reply.json()["predictions"]


def test_outputs_are_checked_and_an_exception_is_one_line(tmp_path):
    results = {
        "{'y': x.astype('f8') + 1}": [1.0],
        "{'y': [1]}": [1.0],
        "x": "must give a dict of ['y'], and gave ndarray",
        "{'y': x, 'z': x}": "and gave ['y', 'z']",
        "{'y': x[None]}": "Its shape is [1, 1], not [-1]",
        "{'y': ['a']}": "Its type is string",
        "{'y': [None]}": "other values than numbers or strings",
        "exec('raise OSError(chr(10).join(list(str(12))))')": "The model raised OSError: 1 2",
        "sys.exit(3)": "predict ended with SystemExit",
    }
    options = ", ".join(f"lambda: {each}" for each in results)
    with serving(
        tmp_path, m=code(f"x, n = x * 0, int(x[0]); return [{options}][n]()", "pass")
    ) as server:
        for number, expected in enumerate(results.values()):
            got = said(server.predict("m", [number]))
            assert got == expected if isinstance(expected, list) else expected in got
        assert "has the shape [1, 1], not [-1]" in said(server.predict("m", [[1]]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = (", "SyntaxError"),
        ("x = 1", "must define a class named Model"),
        ("raise SystemExit(2)", "called sys.exit(2)"),
        (code("pass", "inputs = {'x': 'float32'}"), "Model.inputs must be like"),
        (code("pass", "inputs = {'z': ('float32', [1])}"), "needs a method predict(self, z)"),
    ],
)
def test_a_model_that_cannot_load_says_why(text, cause, tmp_path):
    with serving(tmp_path, wait=False, m=text) as server:
        until(lambda: cause in server.get("/v1/models/m").body.decode(), 20)


def test_one_that_declares_nothing_runs_each_call_once_and_alone(tmp_path):
    body = "n = self.count; time.sleep(0.002); self.count = n + 1; return {'y': [n * len(x)]}"
    with serving(tmp_path, m=code(body, "pass")) as server, ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda _: said(server.predict("m"))[0], range(40))
        assert sorted(answers) == list(range(40))


@pytest.mark.parametrize("declares", ["stateless = True", "row_wise = True"])
def test_only_a_row_wise_one_is_batched(declares, tmp_path):
    body = "time.sleep(0.01); return {'y': x * 0 + len(x)}"
    with serving(tmp_path, m=code(body, declares)) as server, ThreadPoolExecutor(16) as threads:
        sizes = set(threads.map(lambda _: said(server.predict("m"))[0], range(100)))
        assert (max(sizes) > 1) == ("row_wise" in declares)


@pytest.mark.parametrize(
    "data",
    [
        b"uses: {a: 7, b: stable, c:}",
        b"\xef\xbb\xbf# x\r\nUses:\r\n\r\n  a: '7'\r\n  b: stable\r\n  c:\r\n",
    ],
)
def test_uses_as_people_write_it(data):
    assert read_uses(data) == (ModelSpec("a", 7), ModelSpec("b", None, "stable"), ModelSpec("c"))


@pytest.mark.parametrize(
    "data", [b"use: {a: 1}", b"uses: [a]", b"uses: {a: [1]}", b"uses: {a: 1, a: 2}", b""]
)
def test_unclear_uses_are_refused(data):
    with pytest.raises(ServingError):
        read_uses(data)


LOOK = "self.context.predict('t', {'keys': x.astype('i8')})"
CALLS = {
    "blocking": code(f"return {{'y': {LOOK}['values']}}"),
    "thread": code(
        f"return {{'y': ThreadPoolExecutor().submit(lambda: {LOOK}).result()['values']}}"
    ),
    "coroutine": code(f"return {{'y': (await {LOOK})['values']}}", "row_wise = True", "async def"),
}


def table(folder, **settings):
    return {
        "name": "t",
        "base_path": write_table(folder / "t/1", 1),
        "model_platform": "lookup_table",
    } | settings


@pytest.mark.parametrize("style", CALLS)
def test_a_composite_and_its_part_swap_and_roll_back_as_one(style, tmp_path):
    with (
        serving(tmp_path, table(tmp_path), m=(CALLS[style], {"t": 1})) as server,
        Traffic(server, "m") as traffic,
    ):
        write_python(tmp_path / "m/2", CALLS[style], {"t": 2})
        server.wait_for_warning("m", "It uses version 2 of t, which cannot load")
        write_table(tmp_path / "t/3", 3)
        server.wait_for("t", 1, 3)
        assert server.version("t", 1)["kept_by"] == ["used by m"]
        server.start_watcher()
        write_table(tmp_path / "t/2", 2)
        traffic.sees(2)
        server.wait_for("t", 2, 3)
        assert server.decide("m", "rollback").status == 200
        traffic.sees(1)
        server.wait_for("t", 1, 3)


def test_cycles_and_missing_parts_are_refused_with_the_reason(tmp_path):
    def calls(name):
        return code(f"return self.context.predict('{name}', {{'x': x}})", "pass")

    models = {"a": (calls("b"), {"b": 1}), "b": (calls("a"), {"a": 1}), "c": (calls("z"), {"z": 1})}
    models |= {
        "d": (calls("t"), {"t": "stable"}),
        "e": calls("f"),
        "f": calls("e"),
        "g": calls("z"),
    }
    with serving(tmp_path, table(tmp_path), wait=False, **models) as server:
        server.wait_for_warning("a", "in a cycle: a > b > a")
        server.wait_for_warning("c", "It uses z, and there is no such model")
        server.wait_for_warning("d", "there is no such label")
        until(lambda: all(map(server.available, "efg")))
        assert "in a cycle: e > f > e" in said(server.predict("e"))
        assert (
            server.predict("g").status,
            "In z: Servable not found" in said(server.predict("g")),
        ) == (400, True)


def test_a_part_in_use_cannot_leave_the_config(tmp_path):
    with serving(tmp_path, table(tmp_path), m=(CALLS["blocking"], {"t": 1})) as server:
        controller = server.watcher._controller
        with pytest.raises(ServingError, match="t cannot be removed while m uses it"):
            controller.check([each for each in controller.configs() if each.name == "m"])


def test_parts_get_the_callers_deadline_and_no_made_up_write(tmp_path):
    slow = code("await asyncio.sleep(60)", "pass", "async def")
    counter = code("self.count += 1; return {'y': [self.count]}", "pass")
    outer = code("return self.context.predict('slow' if x[0] > 1 else 'counter', {'x': x})")
    models = {"slow": slow, "counter": counter, "m": (outer, {"slow": 1, "counter": 1})}
    with serving(tmp_path, **models) as server, server.channel() as channel:
        assert said(server.predict("m", [0])) == [1]
        with pytest.raises(Exception, match="DEADLINE_EXCEEDED"):
            grpc_predict(channel, "m", [2], timeout=0.3)
        started = time.monotonic()
        (gateway,) = (each for each in server.apps.values() if hasattr(each, "plane"))
        until(lambda: not any(each.running for each in gateway.plane.dispatchers.values()))
        assert time.monotonic() - started < 20


def test_nested_calls_pass_full_queues_and_a_gateways_replacement(tmp_path):
    part = table(tmp_path, max_concurrency=1)
    with serving(tmp_path, part, m=(CALLS["blocking"], {"t": 1})) as server:
        with ThreadPoolExecutor(64) as threads:
            assert set(
                threads.map(lambda n: said(server.predict("m", [n]))[0] - n, [*range(100)] * 3)
            ) == {1}
        before = set(server.apps)
        server.start_watcher(access_log=True)
        until(lambda: len(server.apps) == len(before) and set(server.apps) != before)
        assert said(server.predict("m", [2])) == [3]
