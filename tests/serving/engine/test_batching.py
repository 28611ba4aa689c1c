import json
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.config.models import BatchingConfig
from serving.engine.batching import pack
from serving.engine.runner import Runner
from serving.loaders.base import LoadOptions, find_loader
from serving.protocol.messages import JUDGE, NOT_REPLAYED, REPLAY, Call, Method


@pytest.fixture(scope="module")
def runner(exports):
    def load(*kind):
        servable = find_loader("tensorflow").load(exports.path(*kind), LoadOptions())
        return Runner("m", 1, servable, LoadOptions())

    return load


def answer(runner, signature, inputs, batching=None, flags=0, reference=None):
    bodies = [json.dumps({"signature_name": signature, "inputs": each}).encode() for each in inputs]
    calls = deque(
        Call(i, Method.REST_PREDICT, flags, 9, memoryview(b), reference)
        for i, b in enumerate(bodies)
    )
    done = deque()
    runner.answer(calls, done, None if batching is None else BatchingConfig(**batching).settings())
    return sorted(done, key=lambda reply: reply.index)


def outputs(replies):
    return [
        json.loads(reply.body)["outputs"] if not reply.code else reply.code for reply in replies
    ]


@pytest.mark.parametrize(
    ("batching", "sizes"),
    [
        ({}, [[6], [6, 6], [6, 6, 6]]),
        ({"max_batch_size": 4}, [[3], [3, 3], [3, 3, 3]]),
        ({"max_batch_size": 8, "allowed_batch_sizes": [4, 8]}, [[8], [8, 8], [8, 8, 8]]),
        (
            {"enable_large_batch_splitting": True, "max_execution_batch_size": 4},
            [[4], [4, 4], [4, 2, 2]],
        ),
        ({"max_batch_size": 2}, [[1], [2, 2], 3]),
    ],
)
def test_the_model_sees_joined_rows(runner, batching, sizes):
    assert outputs(answer(runner("tool"), "size", [[0], [0, 0], [0, 0, 0]], batching)) == sizes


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
    assert outputs(answer(counter, "add", [[1]], flags=REPLAY)) == [NOT_REPLAYED]
    assert outputs(answer(counter, "serving_default", [[0]], flags=REPLAY)) == [[3]]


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


def test_a_mirrored_call_is_compared_output_by_output(runner):
    reference = b'{"outputs": [[1.0, 2.5], [4.0, 3.0]]}'
    (reply,) = answer(
        runner("echo"), "float32", [[[1, 2], [3, np.inf]]], flags=JUDGE, reference=reference
    )
    seen = reply.extra.differences["float32/y"]
    assert (reply.body, reply.extra.non_finite) == (b"", True)
    assert (seen.largest, seen.total, seen.rows, seen.agreeing_rows) == (1.0, 1.5, 2, 1)
