"""Transformers on OpenVINO: sequences of any length, layer norms, GELUs and masks."""

import numpy as np
import pytest
import tensorflow as tf

from serving.errors import ServingError
from serving.loaders.tensorflow import openvino
from tests.serving.loaders.test_openvino import calls, pytestmark, weights  # noqa: F401
from tests.support.engine import export, load, run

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
    return tf.where(tf.ones_like(scores, tf.bool) & seen, scores, -2.4e38)


def encoder(path, mask=added, normalize=norm, approximate=False):
    def function(x, table, positions, q, w):
        seen, y = (x > 0)[:, None], tf.gather(table, x)
        y += tf.gather(positions, tf.range(tf.shape(x)[1]))
        for _ in range(2):
            scores = tf.einsum("btc,bsc->bts", tf.tensordot(y, q, 1), y) / 8**0.5
            y = normalize(y + tf.nn.softmax(mask(scores, seen)) @ y)
            y = normalize(y + tf.nn.gelu(tf.tensordot(y, w, 1), approximate))
        return y

    held = {"table": weights(9, 8), "positions": weights(40, 8)}
    return both(path, function, IDS, q=weights(8, 8, scale=0.3), w=weights(8, 8), **held)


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


def test_a_length_on_which_the_runtimes_differ_stays_on_tensorflow(tmp_path, monkeypatch):
    split, plain = encoder(tmp_path)
    call = openvino.Network.__call__
    monkeypatch.setattr(openvino.Network, "__call__", lambda *a: [y * 1.01 for y in call(*a)])
    for rows in 1, 1, 2:
        ids = np.ones((rows, 5), "i")
        np.testing.assert_allclose(outcome(split, ids), outcome(plain, ids), atol=1e-4)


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

    split, plain = both(tmp_path, function, ROWS, w=tf.Variable(np.eye(8, dtype="f")))
    x = np.float32([[-30] * 8, [0] * 8])
    expected = outcome(plain, x)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(outcome(split, x), expected, 1e-4)


def test_a_quotient_that_is_rounded_down_keeps_its_bits(tmp_path):
    def function(x, w):
        y = x @ w / 41.0
        return tf.floor(y) + 0 * (y @ w)

    export(tmp_path, function, ROWS, w=tf.Variable(np.eye(8, dtype="f")))
    split = load(tmp_path)[0]._plans["serving_default"].split
    assert "RealDiv" not in [node.op for node in split.cut.nodes]
