import numpy as np
import pytest
import tensorflow as tf

from serving.errors import ServingError
from serving.loaders.tensorflow import openvino, optimizer
from tests.serving.loaders.test_runtime import printed
from tests.support.engine import export, load, run, vector

pytestmark = pytest.mark.skipif(not openvino.is_installed(), reason="OpenVINO has no wheel here")
IMAGES = tf.TensorSpec([None, 8, 8, 3], name="x")
RANDOM = np.random.default_rng(0)
X = RANDOM.random((3, 8, 8, 3), "f")


def weights(*shape, scale=1):
    return tf.Variable(scale * RANDOM.normal(size=shape).astype("f"))


def network(x, k, w):
    x = tf.nn.relu(tf.nn.conv2d(x, k, 1, "SAME") + 0.5)
    x = x + tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 1, "VALID")
    return tf.reduce_mean(x, [1, 2]) @ w


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Each time measured is half of the last, so OpenVINO wins. Gives the inputs that it gets."""
    times, seen, call = (0.5**n for n in range(99)), [], openvino.Network.__call__
    monkeypatch.setattr(optimizer, "measure", lambda *_: 10 * next(times))
    monkeypatch.setattr(openvino.Network, "__call__", lambda *a: seen.append(a[1]) or call(*a))
    return seen


def both(path, function, spec=IMAGES, scale=1, **more):
    export(path, function, spec, k=weights(3, 3, 3, 4, scale=scale), w=weights(4, 2), **more)
    return load(path)[0], load(path, openvino=False, freeze=False)[0]


def test_a_dense_region_runs_there_and_the_steps_around_it_keep_their_bits(tmp_path, calls):
    def function(x, k, w, d):
        exact = tf.floor(x / d)
        return tf.concat([network(exact, k, w), exact[:, 0, 0] / d], 1)

    split, plain = both(tmp_path, function, d=41.0)
    x = np.float32(41 * RANDOM.integers(1, 9, X.shape))
    calls.clear()
    got, expected = run(split, x=x)["y"], run(plain, x=x)["y"]
    np.testing.assert_allclose(got, expected, 1e-4)
    assert got[:, 2:].tobytes() == expected[:, 2:].tobytes()
    assert [each[0].tolist() for each in calls] == [(x // 41).tolist()]
    assert "8 dense ops on OpenVINO (float32" in split.placement[0]
    assert not plain.placement


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38])
def test_what_is_not_finite_comes_out_as_in_tensorflow(odd, tmp_path):
    split, plain = both(tmp_path, network)
    x = X.copy()
    x[1, 3, 3] = odd
    np.testing.assert_allclose(run(split, x=x)["y"], run(plain, x=x)["y"], 1e-4)


@pytest.mark.parametrize("shape", [(0, 8, 8, 3), (1, 6, 9, 3), (1, 8, 8, 2), (8, 3)])
def test_other_shapes_get_tensorflows_answer_or_error(shape, tmp_path, calls):
    def outcome(servable):
        try:
            return run(servable, x=np.ones(shape, "f"))["y"].round(2).tolist()
        except ServingError as error:
            return error.code

    split, plain = both(tmp_path, network)
    calls.clear()
    assert (outcome(split), calls) == (outcome(plain), [])


def test_it_is_given_only_so_many_shapes(tmp_path, calls):
    split, _ = both(tmp_path, network)
    for rows in range(1, 100):
        run(split, x=X[:1].repeat(rows, 0))
    assert len({len(each[0]) for each in calls}) == 64


def test_an_assert_still_fails(tmp_path):
    def function(x, k, w):
        with tf.control_dependencies([tf.debugging.assert_less(x, 2.0, "too bright")]):
            return network(x, k, w)

    split, _ = both(tmp_path, function)
    assert "on OpenVINO" in split.placement[0]
    with pytest.raises(ServingError, match="too bright"):
        run(split, x=X + 2)


def test_a_model_that_decodes_images_gains_too(tmp_path, calls):
    def function(x, k, w):
        def decode(data):
            return tf.image.resize(tf.io.decode_jpeg(data, 3), (8, 8)) / 255

        return network(tf.map_fn(decode, x, fn_output_signature=tf.float32), k, w)

    split, plain = both(tmp_path, function, vector(tf.string))
    x = np.array([tf.io.encode_jpeg(np.uint8(255 * each)).numpy() for each in X], object)
    calls.clear()
    np.testing.assert_allclose(run(split, x=x)["y"], run(plain, x=x)["y"], 1e-4)
    assert len(calls) == 1


def test_huge_weights_and_wrong_results_keep_it_on_tensorflow(tmp_path, monkeypatch):
    assert "a weight is huge" in both(tmp_path / "a", network, scale=1e30)[0].placement[0]
    call = openvino.Network.__call__
    monkeypatch.setattr(openvino.Network, "__call__", lambda *a: [y * 1.01 for y in call(*a)])
    split, plain = both(tmp_path / "b", network)
    assert "results differ" in split.placement[0]
    np.testing.assert_allclose(run(split, x=X)["y"], run(plain, x=X)["y"], 1e-4)


def test_bfloat16_reports_its_error(tmp_path, monkeypatch):
    monkeypatch.setattr(openvino, "has_bfloat16", lambda: True)
    monkeypatch.setattr(optimizer, "wants_bfloat16", lambda _: True)
    assert "(bfloat16, off by up to " in both(tmp_path, network)[0].placement[0]


def test_no_telemetry_is_imported_and_the_weights_are_held_once(tmp_path):
    export(
        tmp_path, lambda x, w: x @ w, tf.TensorSpec([None, 8192], name="x"), w=weights(8192, 6144)
    )
    code = """
from serving import memory
from serving.loaders.tensorflow import openvino, optimizer, session_servable
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
times = (0.5**n for n in range(99))
optimizer.measure = lambda *_: next(times)
openvino.has_bfloat16()
before = psutil.Process().memory_info().rss
servable, RUN = load(), ("serving_default", {"x": np.ones((1, 8192), "f")}, ("y",))
servable.optimize([RUN]), servable.run(*RUN), memory.return_memory()
copies = (psutil.Process().memory_info().rss - before) / (8192 * 6144 * 4)
telemetry = [name for name in sys.modules if "telemetry" in name]
print("on OpenVINO" in servable.placement[0], copies < 1.7 or copies, telemetry)
"""
    assert printed(code, tmp_path).stdout == "True True []\n"
