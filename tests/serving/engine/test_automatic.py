import json
from collections import deque

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from serving.choice import Choice
from serving.core.calls import Call
from serving.core.tensors import PROVEN, Rows, Signature, TensorSpec
from serving.engine import automatic
from serving.engine.helpers import Helpers
from serving.engine.runner import Runner
from serving.errors import Code, invalid
from serving.loaders.base import LoadOptions, Servable
from serving.protocol import protos, tensor_proto
from tests.support.engine import answer, batches, export, load, outputs
from tests.support.server import until
from tests.support.world import World


class Doubles(Servable):
    """A run takes `cost(rows)` on the fake clock, and fails if it is given 13."""

    def __init__(self, cost=lambda rows: 0, rows=PROVEN, device=""):
        spec = TensorSpec(np.dtype("f"), (-1,))
        self.signatures = {"serving_default": Signature({"x": spec}, {"y": spec}, rows=rows)}
        self.cost, self.device, self.now, self.sizes = cost, device, 0.0, []

    def run(self, signature, inputs, outputs):
        self.sizes.append(len(inputs["x"]))
        self.now += self.cost(len(inputs["x"]))
        if 13 in inputs["x"]:
            raise invalid("13")
        return {"y": 2 * inputs["x"]}


def runner_of(model, monkeypatch):
    monkeypatch.setattr(automatic, "perf_counter", lambda: model.now)
    return Runner("m", 1, model, LoadOptions())


def ask(runner, inputs):
    return answer(runner, "", inputs, automatic=True)


def grpc(runner, inputs):
    calls = deque()
    for index, values in enumerate(inputs):
        request = protos.PredictRequest()
        request.inputs["x"].MergeFromString(tensor_proto.encode(np.float32(values)))
        calls.append(Call("grpc/predict", memoryview(request.SerializeToString()), None, index, 9))
    runner.answer(calls, done := deque(), None, True)
    return [
        each.code or list(protos.PredictResponse.FromString(each.body).outputs["y"].float_val)
        for each in sorted(done, key=lambda reply: reply.index)
    ]


def test_only_proven_rows_are_joined(monkeypatch, tmp_path):
    assert batches(ask(runner_of(Doubles(), monkeypatch), [[1], [2, 3]])) == [(3, 3)]
    assert batches(ask(runner_of(Doubles(rows=Rows()), monkeypatch), [[1], [2, 3]])) == []
    centered = load(export(tmp_path, lambda x: x - tf.reduce_mean(x)))[0]
    replies = ask(Runner("m", 1, centered, LoadOptions()), [[1], [2, 4]])
    assert (outputs(replies), replies[0].extra.apart) == ([[0], [-1, 1]], True)


@pytest.mark.parametrize(
    ("cost", "joins"),
    [
        (lambda rows: 0.01 + 0.001 * rows, True),
        (lambda rows: 0.01 * rows**1.1, False),
        (lambda rows: 0.001 * rows**1.1, True),
        (lambda rows: 0.001 * rows**1.4, False),
    ],
    ids=["pays", "does not", "quick and about equal", "quick and far slower"],
)
def test_it_follows_the_measured_time(cost, joins, monkeypatch):
    runner = runner_of(Doubles(cost), monkeypatch)
    for _ in range(12):
        replies = ask(runner, [[1], [2], [3], [4]])
        assert outputs(replies) == [[2], [4], [6], [8]]
    assert (batches(replies), replies[0].extra.apart) == ([(4, 4)] * joins, not joins)


@pytest.mark.parametrize("device", ["", "GPU"])
@given(st.lists(st.lists(st.integers(0, 15), max_size=3), min_size=1, max_size=6), st.booleans())
def test_each_caller_gets_what_it_would_alone(device, inputs, alike):
    inputs = [([*each, 0, 0])[:2] for each in inputs] if alike else inputs
    runner = Runner("m", 1, Doubles(device=device), LoadOptions())
    runner.automatic.warm([("serving_default", {"x": np.float32([1])}, ("y",))])
    runner.automatic.sure.add("serving_default")
    expected = [Code.INVALID_ARGUMENT if 13 in each else [2 * x for x in each] for each in inputs]
    assert grpc(runner, inputs) == outputs(ask(runner, inputs)) == expected


def test_a_gpu_runs_only_sizes_that_were_warmed_and_refuses_no_call(monkeypatch):
    runner = runner_of(model := Doubles(lambda rows: 0.004 * rows, device="GPU"), monkeypatch)
    runner.automatic.warm([("serving_default", {"x": np.float32([1])}, ("y",))])
    assert set(model.sizes) == {1, 2, 4, 8, 16}
    model.sizes.clear()
    for inputs in ([[1, 2, 3]], [[1]] * 5, [[1] * 9] * 2, [[1] * 2000]):
        assert grpc(runner, inputs) == [[2 * x for x in each] for each in inputs]
    assert model.sizes == [4, 8, 16, 16, 2000]


@pytest.mark.parametrize(
    ("flags", "settings", "expected"),
    [
        ({}, {}, (True, False)),
        ({"enable_batching": False}, {}, (False, False)),
        ({}, {"batching": False}, (False, False)),
        ({"enable_batching": True}, {}, (False, True)),
        ({}, {"batching": True}, (False, True)),
    ],
)
def test_it_is_on_unless_something_is_said(flags, settings, expected):
    world = World(**flags)
    world.put(1)
    world.configure(**settings)
    route = world.run().route()
    assert (route.automatic, bool(route.batching)) == expected


def test_a_choice_takes_the_fastest_way_and_looks_again():
    choice, costs, picks = Choice([1, 1, 1.5]), [3, 2, 1.5], []
    for number in range(4000):
        costs[0] = 3 if number < 500 else 1
        timed, way = choice.rest <= 0, choice.pick()
        picks.append(way)
        if timed:
            choice.record(way, costs[way])
    assert (set(picks[15:1000]), set(picks[1100:2000])) == ({1}, {0})
    assert picks.count(2) <= 20


def test_a_choice_is_made_again_when_its_way_grows_slow():
    choice = Choice([1, 1])
    for way, seconds in (0, 1), (1, 1.2):
        choice.record(way, seconds, tries=5)
    for seconds in [1, 1, 1, 1, 9] * 20:
        choice.watch(seconds)
    assert choice.rest
    for _ in range(10):
        choice.watch(2)
    assert not choice.rest


def test_large_bodies_are_decoded_by_other_processes():
    runner = Runner("m", 1, Doubles(), LoadOptions())
    runner.helpers, codec = Helpers(2), runner.codecs["rest/predict"]
    inputs = [[number + 0.125] * 50_000 for number in range(2)]
    own, decode = [], codec.decode
    codec.decode = lambda body: own.append(len(body)) or decode(body)

    def all_helped():
        own.clear()
        assert outputs(ask(runner, inputs)) == [[2 * x for x in each] for each in inputs]
        return not own

    until(all_helped)
    good, bad = ask(runner, [inputs[0], [*inputs[1], "word"]])
    assert (json.loads(good.body)["outputs"][0], bad.code) == (0.25, Code.INVALID_ARGUMENT)
    assert b"a string" in bad.body
