"""Transformers on OpenVINO: sequences of any length, layer norms, GELUs and masks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import tensorflow as tf

from serving.errors import ServingError
from serving.loaders.tensorflow import openvino
from tests.serving.loaders.test_openvino import calls, pytestmark, weights  # noqa: F401
from tests.support.engine import export, load, run
from tests.support.server import until

IDS = tf.TensorSpec([None, None], tf.int32, "x")
ROWS = tf.TensorSpec([None, 8], name="x")


def norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, 0.1, 0.9, 1e-12)


def keras_norm(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.maximum(tf.reduce_mean(tf.square(x), -1, keepdims=True) - tf.square(mean), 0)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


def added(scores, seen):
    return scores + (1 - tf.cast(seen, tf.float32)) * -1e30


def selected(scores, seen):
    return tf.where(tf.ones_like(scores, tf.bool) & seen, scores, tf.float32.min)


def encoder(path, mask=added, normalize=norm, approximate=False):
    def function(x, table, positions, q, w):
        seen, y = (x > 0)[:, None], tf.gather(table, x)
        y += tf.gather(positions, tf.range(tf.shape(x)[1]))
        for _ in range(2):
            scores = tf.einsum("btc,bsc->bts", tf.tensordot(y, q, 1), y) / 8**0.5
            y = normalize(y + tf.nn.softmax(mask(scores, seen)) @ y)
            y = normalize(y + tf.nn.gelu(tf.tensordot(y, w, 1), approximate) @ q)
        return y

    held = {"table": weights(9, 8), "positions": weights(40, 8)}
    return both(path, function, IDS, q=weights(8, 8, scale=0.3), w=weights(8, 8), **held)


def identity():
    return tf.Variable(np.eye(8, dtype="f"))


def both(path, function, spec, **held):
    export(path, function, spec, **held)
    return load(path)[0], load(path, openvino=False, freeze=False)[0]


def outcome(servable, x):
    try:
        return run(servable, x=x)["y"]
    except ServingError as error:
        return error.code


@pytest.mark.parametrize("kind", [(added, norm, False), (selected, keras_norm, True)])
def test_an_encoder_runs_there_whole_at_any_length(kind, tmp_path, calls):  # noqa: F811
    split, plain = encoder(tmp_path, *kind)
    inside = [node.op for node in split._plans["serving_default"].split.cut.nodes]
    assert (inside.count("Softmax"), inside.count("Rsqrt")) == (2, 4)
    random = np.random.default_rng(0)
    for shape in [(1, 1), (3, 2), (2, 17), (1, 40), (4, 32)]:
        ids = random.integers(9, size=shape, dtype="i")
        ids[-1] *= len(ids) == 1  # A row that is all padding.
        calls.clear()
        expected, first, second = (run(each, x=ids)["y"] for each in (plain, split, split))
        np.testing.assert_allclose(first, expected, atol=1e-4)
        np.testing.assert_allclose(second, expected, atol=1e-4)
        assert len(calls) == 2
    for bad in np.ones((1, 41), "i"), np.int32([[1, 9]]), np.ones((1, 0), "i"):
        np.testing.assert_array_equal(outcome(split, bad), outcome(plain, bad))


def test_each_of_openvinos_streams_follows_a_change_of_shape(tmp_path):
    def function(x, w):
        y = tf.nn.softmax(x @ w)
        return tf.nn.softmax(tf.einsum("btc,bsc->bts", y, y) / 3.0) @ y @ w

    spec = tf.TensorSpec([None, None, 8], name="x")
    split, plain = both(tmp_path, function, spec, w=weights(8, 8))
    network, random = split._plans["serving_default"].split.network, np.random.default_rng(0)
    for shape in (1, 1, 8), (2, 5, 8), (1, 8, 8), (3, 24, 8), (1, 9, 8):
        x = random.random(shape, "f")
        for one_thread in [True] * 4 + [False]:
            np.testing.assert_allclose(network([x], one_thread)[0], outcome(plain, x), atol=1e-4)


def test_a_length_on_which_the_runtimes_differ_stays_on_tensorflow(tmp_path, monkeypatch):
    split, plain = encoder(tmp_path)
    call = openvino.Network.__call__
    both_in, ids = Barrier(2, timeout=30), np.ones((1, 5), "i")
    with ThreadPoolExecutor(1) as thread:

        def wrong(*arguments):
            if both_in.wait() == 1:  # The second to come in goes on when the first has its answer.
                first.result()
            return [y * 1.01 for y in call(*arguments)]

        monkeypatch.setattr(openvino.Network, "__call__", wrong)
        first = thread.submit(outcome, split, ids)
        until(lambda: both_in.n_waiting)
        answers = [outcome(split, ids), first.result(), outcome(split, ids)]
    np.testing.assert_allclose(answers, [outcome(plain, ids)] * 3, atol=1e-4)


def test_a_length_is_judged_by_the_region_and_not_by_what_is_left_of_it(tmp_path, monkeypatch):
    spec, call = tf.TensorSpec([None, None, 8], name="x"), openvino.Network.__call__
    split, plain = both(tmp_path, lambda x, w: tf.floor(x @ w), spec, w=identity())
    monkeypatch.setattr(openvino.Network, "__call__", lambda *a: [y * 1.01 for y in call(*a)])
    for value in 0.5, 500:
        x = np.full((1, 5, 8), value, "f")
        np.testing.assert_array_equal(outcome(split, x), outcome(plain, x))


def test_a_very_long_sequence_is_left_to_tensorflow(tmp_path, calls):  # noqa: F811
    spec = tf.TensorSpec([None, None, 8], name="x")
    split, _ = both(tmp_path, lambda x, w: tf.matmul(x @ w, x, False, True) @ x, spec, w=identity())
    calls.clear()
    for length in 1000, 2000:
        outcome(split, np.ones((1, length, 8), "f"))
    assert [each[0].shape[1] for each in calls] == [1000]


@pytest.mark.parametrize("step", [tf.math.erfc, tf.math.erf, lambda y: -tf.nn.gelu(-y)])
def test_the_tail_of_an_error_function_is_kept(step, tmp_path):
    split, plain = both(tmp_path, lambda x, w: tf.math.log(step(x @ w)), ROWS, w=identity())
    x = np.float32([[3e-8, 1e-6, 1, 2, 3, 3.7, 4, 6]])
    np.testing.assert_allclose(outcome(split, x), outcome(plain, x), 1e-4)


def test_a_variance_that_overflows_is_not_hidden(tmp_path):
    def function(x, wide, w):
        return keras_norm(x @ wide @ (w * 1e8)) @ w

    wide = tf.Variable(np.tile(np.arange(8, dtype="f") / 4, (256, 1)))
    spec = tf.TensorSpec([None, 256], name="x")
    split, plain = both(tmp_path, function, spec, wide=wide, w=identity())
    x = np.full((1, 256), 9e8, "f")
    assert "on OpenVINO" in split.placement[0]
    assert np.isnan(outcome(plain, x)).all()
    assert np.isnan(outcome(split, x)).all()


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: tf.nn.softmax(tf.where(x > 0, y, -np.inf)),
        lambda x, y: y * tf.math.rsqrt(tf.cast(tf.shape(x)[0], tf.float32)),
        lambda x, y: x * y,
        lambda x, y: tf.square(tf.nn.relu(y)),
    ],
)
def test_a_step_that_openvino_may_not_take_leaves_it_the_rest(step, tmp_path):
    def function(x, w):
        y = x
        for _ in range(4):
            y = step(x, y @ w) @ w
        return y

    assert "on OpenVINO" in both(tmp_path, function, ROWS, w=weights(8, 8))[0].placement[0]


@pytest.mark.parametrize(
    "step",
    [
        lambda y: tf.math.rsqrt(y + 20),
        lambda y: tf.math.rsqrt(tf.reduce_mean(tf.square(y), -1, keepdims=True) - 1e-3) * y,
        lambda y: (y + 20) ** 0.5,
        lambda y: y / y,
    ],
)
def test_a_nan_that_moderate_values_make_is_not_hidden(step, tmp_path):
    def function(x, w):
        return tf.maximum(step(x @ w), 0.0) @ w

    split, plain = both(tmp_path, function, ROWS, w=identity())
    x = np.float32([[-30] * 8, [0] * 8])
    expected = outcome(plain, x)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(outcome(split, x), expected, 1e-4)


def test_a_quotient_that_is_rounded_down_keeps_its_bits(tmp_path):
    def function(x, w):
        y = x @ w / 41.0
        return tf.floor(y) + 0 * (y @ w)

    export(tmp_path, function, ROWS, w=identity())
    split = load(tmp_path)[0]._plans["serving_default"].split
    assert "RealDiv" not in [node.op for node in split.cut.nodes]
