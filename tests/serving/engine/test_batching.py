import json
import random
import threading
import tracemalloc
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from serving.config.models import BatchingConfig
from serving.core.calls import Call, Fate, Options
from serving.core.tensors import Signature, TensorSpec
from serving.engine.batching import FIRST_CHECKS, pack
from serving.engine.runner import Runner
from serving.engine.warmup import warm
from serving.errors import Code, invalid
from serving.loaders.base import WARMUP_FILE, LoadOptions, Servable, find_loader
from serving.protocol import protos, tfrecord
from serving.transport.work import give_back
from tests.support.engine import answer, batches, export, load, outputs, vector


@pytest.fixture(scope="module")
def runner(exports):
    def loaded(*kind):
        servable = find_loader("tensorflow").load(exports.path(*kind), LoadOptions())
        return Runner("m", 1, servable, LoadOptions())

    return loaded


@pytest.mark.parametrize(
    ("batching", "expected"),
    [
        ({}, [(6, 6)]),
        ({"max_batch_size": 4}, [(3, 3), (3, 3)]),
        ({"max_batch_size": 8, "allowed_batch_sizes": [4, 8]}, [(6, 8)]),
        ({"enable_large_batch_splitting": True, "max_execution_batch_size": 4}, [(4, 4), (2, 2)]),
    ],
)
def test_rows_are_joined(runner, batching, expected):
    replies = answer(runner("affine", 1), "", [[0], [1, 2], [3, 4, 5]], batching)
    assert (outputs(replies), batches(replies)) == ([[1], [2, 3], [4, 5, 6]], expected)


def test_a_request_above_the_batch_size_is_refused(runner):
    replies = answer(runner("affine", 1), "", [[0], [0, 0, 0]], {"max_batch_size": 2})
    assert outputs(replies) == [[1], Code.INVALID_ARGUMENT]


@pytest.mark.parametrize(
    ("function", "spec", "inputs", "expected"),
    [
        (lambda x: x - tf.reduce_mean(x), None, [[1], [5], [2, 4]], [[0], [0], [-1, 1]]),
        (
            lambda x: tf.strings.split(x).flat_values,
            vector(tf.string),
            [["a b"], [""]],
            [["a", "b"], []],
        ),
        # Proven for matrices, and sent vectors.
        (tf.nn.softmax, tf.TensorSpec([None, None], name="x"), [[1], [5]], [[1], [1]]),
        (tf.nn.softmax, tf.TensorSpec(None, name="x"), [[1], [5]], [[1], [1]]),
    ],
)
@pytest.mark.parametrize("batching", [{}, {"max_batch_size": 4, "allowed_batch_sizes": [4]}])
def test_rows_that_would_mix_are_never_joined(function, spec, inputs, expected, batching, tmp_path):
    model = Runner("m", 1, load(export(tmp_path, function, spec))[0], LoadOptions())
    replies = answer(model, "", inputs, batching)
    assert (outputs(replies), batches(replies)) == (expected, [])


@pytest.mark.parametrize(
    ("model", "signature", "inputs"),
    [
        ("shapes", "scalar", [1, 2]),
        ("shapes", "total", [[1, 2], [3]]),
        ("shapes", "uneven", [[1, 2], [3]]),
        ("shapes", "positives", [[1, -2], [3]]),
        ("shapes", "outer", [{"a": [1], "b": [2]}, {"a": [3], "b": [4]}]),
        ("shapes", "scale", [{"x": [1], "factor": 3}, {"x": [1]}]),
        ("shapes", "no_inputs", [{}, {}]),
        ("shapes", "serving_default", [[[1, 2, 3]], [[1, 2]], [[4, 5, 6]]]),
        ("echo", "float32", [[], [1], [[1, 2]], [[3]], [[4, 5]], []]),
        ("echo", "shape", [[[1, 2]], [[3, 4]]]),
        ("faults", "serving_default", [[5], [-777], [6]]),
    ],
)
@pytest.mark.parametrize("batching", [{}, {"max_batch_size": 4, "allowed_batch_sizes": [4]}])
def test_what_cannot_be_joined_gets_the_unbatched_answer(
    runner, model, signature, inputs, batching
):
    loaded = runner(model)
    alone, joined = answer(loaded, signature, inputs), answer(loaded, signature, inputs, batching)
    assert [(r.code, r.body) for r in joined] == [(r.code, r.body) for r in alone]


def test_padding_uses_each_callers_own_first_element(runner):
    replies = answer(
        runner("echo"),
        "int32",
        [[[1, 2, 3]], [[7]], [5], [[]]],
        {"pad_variable_length_inputs": True},
    )
    assert outputs(replies) == [[[1, 2, 3]], [[7, 7, 7]], [5], [[]]]


def test_a_signature_that_writes_state_runs_once_for_each_call(runner):
    counter = runner("counter")
    assert outputs(answer(counter, "add", [[1], [1], [1]], {})) == [[1], [2], [3]]
    again = Options(replay=True)
    assert answer(counter, "add", [[1]], options=again)[0].fate is Fate.NOT_REPLAYED
    assert outputs(answer(counter, "serving_default", [[0]], options=again)) == [[3]]


@given(st.lists(st.integers(1, 8), max_size=20), st.booleans())
def test_packing_keeps_every_row_in_order(sizes, split):
    settings = BatchingConfig(
        max_batch_size=8, enable_large_batch_splitting=split, max_execution_batch_size=3
    ).settings()
    batches = list(pack(sizes, settings))
    rows = [
        (place, row)
        for batch in batches
        for place, start, end in batch
        for row in range(start, end)
    ]
    assert rows == [(place, row) for place, size in enumerate(sizes) for row in range(size)]
    assert all(
        sum(end - start for _, start, end in batch) <= settings.run_rows for batch in batches
    )


class Functions(Servable):
    """Each signature is a function from x to y."""

    def __init__(self, **functions):
        spec = TensorSpec(np.dtype("f"))
        self.signatures = dict.fromkeys(functions, Signature({"x": spec}, {"y": spec}))
        self.functions = functions
        self.runner = Runner("m", 1, self, LoadOptions(max_tensor_bytes=1 << 20))

    def run(self, signature, inputs, outputs):
        return {"y": self.functions[signature](inputs["x"])}


def test_rows_that_add_up_by_chance_are_not_cut_among_callers():
    model = Functions(repeat=lambda x: np.repeat(x[:, 1], x[:, 0].astype(int)))
    assert outputs(answer(model.runner, "repeat", [[[1, 5]], [[1, 6]]], {})) == [[5], [6]]
    replies = answer(model.runner, "repeat", [[[1, 10]], [[0, 20]], [[2, 30]]], {})
    assert outputs(replies) == [[10], [], [30, 30]]


def test_checks_thin_out_but_never_end():
    random.seed(0)
    sizes = []
    model = Functions(same=lambda x: sizes.append(len(x)) or x)
    for _ in range(FIRST_CHECKS + 1000):
        answer(model.runner, "same", [[1], [2]], {})
    assert sizes[: 3 * FIRST_CHECKS] == [2, 1, 1] * FIRST_CHECKS
    assert 20 < sizes[3 * FIRST_CHECKS :].count(1) < 120


def test_a_model_that_starts_to_mix_late_is_caught_and_stays_unjoined():
    random.seed(0)
    model = Functions(f=lambda x: np.minimum(x, 100 / len(x)))
    for _ in range(100):
        answer(model.runner, "f", [[1], [2]], {})
    answers = [outputs(answer(model.runner, "f", [[1], [80]], {})) for _ in range(500)]
    assert (answers[250:], model.runner.batcher.mixing) == ([[[1], [80]]] * 250, {"f"})


@pytest.mark.parametrize(
    "batching", [{}, {"enable_large_batch_splitting": True, "max_execution_batch_size": 1}]
)
def test_values_are_checked_where_rows_are_unknown(batching):
    model = Functions(centred=lambda x: x - x.mean())
    for _ in range(2 * FIRST_CHECKS):  # These show nothing, so they do not count.
        answer(model.runner, "centred", [[1], [1]], {})
    assert outputs(answer(model.runner, "centred", [[1, 3], [9]], batching)) == [[-1, 1], [0]]


def test_a_servable_may_reuse_its_output_buffer():
    buffer = np.zeros(8, "f")

    def copied(x):
        buffer[: len(x)] = x
        return buffer[: len(x)]

    model = Functions(f=copied)
    for batching in [{}, {"max_batch_size": 2}] * FIRST_CHECKS:
        assert outputs(answer(model.runner, "f", [[1], [2], [3]], batching)) == [[1], [2], [3]]
    assert not model.runner.batcher.mixing
    runs = [("f", {"x": np.float32([n])}, ("y",)) for n in (1, 2)]
    assert [each["y"] for each in model.run_together(runs)] == [1, 2]


def test_a_model_of_a_fixed_batch_size_is_filled_up():
    def four(x):
        if len(x) != 4:
            raise invalid("It takes four rows.")
        return x

    batching = {"max_batch_size": 4, "allowed_batch_sizes": [4]}
    assert outputs(answer(Functions(f=four).runner, "f", [[1], [2]], batching)) == [[1], [2]]


@pytest.mark.parametrize(
    ("count", "batching"), [(100, {}), (1, {"max_batch_size": 128, "allowed_batch_sizes": [128]})]
)
def test_small_bodies_cannot_expand_past_the_limit_together(count, batching):
    shaped = {"x": {"dtype": 1, "tensor_shape": {"dim": [{"size": 1}, {"size": 250_000}]}}}
    body = memoryview(protos.PredictRequest(inputs=shaped).SerializeToString())
    calls, done = deque(Call("grpc/predict", body, None, i, 9) for i in range(count)), deque()
    model = Functions(serving_default=lambda x: x.sum(1))
    tracemalloc.start()
    model.runner.answer(calls, done, BatchingConfig(**batching).settings())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ([reply.code for reply in done], peak < 8 << 20) == ([0] * count, True)


def behind_a_slow_group(seconds_left, meanwhile):
    """The codes of a slow call and of a fast one in the same message."""
    todo, done, early = deque(), deque(), []
    model = Functions(slow=lambda x: early.extend(meanwhile(todo, done)) or x, fast=lambda x: x)
    for index, name in enumerate(model.functions):
        body = json.dumps({"signature_name": name, "inputs": [1]}).encode()
        todo.append(Call("rest/predict", memoryview(body), None, index, (9, seconds_left)[index]))
    model.runner.answer(todo, done, BatchingConfig().settings())
    return [(reply.index, reply.fate or reply.code) for reply in (*early, *done)]


def test_a_call_behind_a_slow_batch_can_be_given_back():
    assert behind_a_slow_group(9, give_back) == [(1, Fate.GIVEN_BACK), (0, 0)]


def test_a_call_that_expires_behind_a_slow_batch_never_runs():
    codes = behind_a_slow_group(0.01, lambda *_: threading.Event().wait(0.02) or [])
    assert codes == [(0, 0), (1, Code.DEADLINE_EXCEEDED)]


def test_method_names_are_checked_only_on_request():
    servable = Functions(f=lambda x: x)
    servable.signatures["f"] = replace(servable.signatures["f"], method_name="other")
    for check, code in ((False, Code.OK), (True, Code.INVALID_ARGUMENT)):
        checked = Runner("m", 1, servable, LoadOptions(check_method_names=check))
        assert answer(checked, "f", [[1]])[0].code == code


def test_each_warmup_record_runs_as_often_as_asked(tmp_path):
    runs = []
    model = Functions(serving_default=lambda x: runs.append(x) or x)
    log = protos.PredictionLog(predict_log={"request": {"inputs": {"x": {"dtype": 1}}}})
    (tmp_path / WARMUP_FILE).parent.mkdir()
    (tmp_path / WARMUP_FILE).write_bytes(tfrecord.encode(log.SerializeToString()) * 2)
    warm(model.runner, tmp_path, LoadOptions(warmup_iterations=3))
    assert len(runs) == 6
