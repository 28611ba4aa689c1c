"""What a load may not change, run or let through."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

from serving.engine import loading, warmup
from serving.engine.runner import Runner
from serving.errors import Code, ServingError
from serving.loaders.base import LoadOptions, find_loader
from serving.loaders.tensorflow import freeze, optimizer
from tests.support.engine import answer, export, load, outputs, run, vector

v1 = tf.compat.v1
MATRIX = tf.TensorSpec([None, 1], name="x")


def through_dense(x, one):
    return tf.nn.bias_add(x[:, None] @ one, one[0] * 0)[:, 0]


@pytest.mark.parametrize("dense", [False, True], ids=["alone", "after a dense layer"])
@pytest.mark.parametrize(
    ("function", "held", "x"),
    [
        (lambda x, w: tf.floor(x / w), {"w": 41.0}, [41.0 * n for n in range(1, 9)]),
        (lambda x, mean, b: (x - mean) + b, {"mean": 1.7e9, "b": 0.75}, [1.7e9]),
        (lambda x, mean, b: (x * 1.0 - mean) + b, {"mean": 1.7e9, "b": 0.75}, [1.7e9]),
        (lambda x, a, b: (x + a) + b, {"a": 1e8, "b": -1e8}, [1.0, 3.0]),
        (lambda x, a, b: x * a * b, {"a": 1e30, "b": 1e30}, [1e-30]),
        (lambda x, w: x * w, {"w": 0.0}, [np.inf, np.nan, 1.0]),
        (lambda x: tf.cast(tf.exp(x) > 0, "float32"), {}, [-80.0, -95.0]),
        (lambda x, w: tf.cast(x * w > 0, "float32"), {"w": 1e-20}, [1e-20, 1.0]),
    ],
)
def test_arithmetic_gives_tensorflows_bits(function, held, x, dense, tmp_path):
    def model(x, one, **held):
        return function(through_dense(x, one) if dense else x, **held)

    x, path = np.float32(x), export(tmp_path, model, one=[[1.0]], **held)
    with tf.Graph().as_default(), v1.Session() as session:
        names = v1.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
        expected = session.run(names.outputs["y"].name, {names.inputs["x"].name: x})
    servable, note = load(path)
    assert note.startswith("froze") == dense
    np.testing.assert_array_equal(run(servable, x=x)["y"], expected)


def test_subnormals_are_flushed_only_during_a_run(tmp_path):
    tiny = np.float32([1e-40])
    assert run(load(export(tmp_path, tf.identity))[0], x=tiny)["y"].tobytes() == tiny.tobytes()
    assert (tiny * 2).tobytes() != bytes(4)


@pytest.mark.parametrize("error", [KeyError, MemoryError])
@pytest.mark.parametrize("where", ["add_frozen_copy", "measure"])
def test_an_optimization_that_fails_falls_back(error, where, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    owner = freeze if where == "add_frozen_copy" else optimizer
    monkeypatch.setattr(owner, where, fail)
    servable, _ = load(export(tmp_path, lambda x, w: x @ w, MATRIX, w=[[3.0]]))
    assert run(servable, x=np.float32([[2]]))["y"] == 6


def test_an_optimization_that_crashed_is_left_out(tmp_path):
    servable = find_loader("tensorflow").load(export(tmp_path / "1", tf.abs), LoadOptions())
    (tmp_path / "note.4194305").touch()  # No process has this id.
    assert "crashed" in loading._optimize(servable, [], tmp_path / "note")
    assert "crashed" not in loading._optimize(servable, [], tmp_path / "note")


def inspected(path):
    files = {str(each.relative_to(path)): 1 << 30 for each in path.rglob("*") if each.is_file()}
    return find_loader("tensorflow").inspect(
        files, lambda n: (path / n).read_bytes(), LoadOptions()
    )


def test_a_print_to_a_file_runs_only_for_calls(tmp_path):
    def audited(x, w):
        tf.print("scored", output_stream=f"file://{tmp_path}/log")
        return x @ w

    servable, _ = load(export(tmp_path / "1", audited, MATRIX, w=[[1.0]]))
    assert servable.signatures["serving_default"].effect == "PrintV2"
    assert (inspected(tmp_path / "1").stateful, (tmp_path / "log").exists()) == (None, False)


def test_an_iterator_starts_at_its_first_element(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.int64, [None])
        number = v1.data.make_one_shot_iterator(tf.data.Dataset.range(99)).get_next()
        v1.saved_model.simple_save(session, str(tmp_path / "1"), {"x": x}, {"y": x + number})
    assert run(load(tmp_path / "1")[0], x=np.array([0]))["y"] == 0


def test_an_op_that_is_not_known_as_a_reader_has_an_effect(tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)

    def remember(x, table):
        tf.map_fn(lambda key: table.insert(key, 1.0) and key, x)
        return table.lookup(x)

    export(tmp_path, remember, vector(tf.string), table=table)
    assert load(tmp_path)[0].signatures["serving_default"].effect == "LookupTableInsertV2"
    data = (tmp_path / "saved_model.pb").read_bytes()
    (tmp_path / "saved_model.pb").write_bytes(
        data.replace(b"LookupTableInsert", b"CuckooTableUpsert")
    )
    assert inspected(tmp_path).stateful is None


def count(x, n, other):
    n.assign_add(1.0)
    return x


def fail_on_the_third(x, n, other):
    with tf.control_dependencies([tf.Assert(n.assign_add(1.0) < 3, [x])]):
        return tf.identity(x)


def copy_the_count(x, n, other):
    other.assign(n.assign_add(1.0))
    return x


@pytest.mark.parametrize(
    ("writer", "reader", "writes"),
    [
        (count, None, False),
        (count, lambda x, n, other: x + other, False),
        (count, lambda x, n, other: x + n, True),
        (count, lambda x, n, other: tf.cond(n > 1, lambda: x, lambda: -x), True),
        (
            count,
            lambda x, n, other: tf.while_loop(lambda y: y[0] < n, lambda y: [y + 1], [x])[0],
            True,
        ),
        (fail_on_the_third, None, True),
        (copy_the_count, None, False),
        (copy_the_count, lambda x, n, other: x + other, True),
    ],
)
def test_a_write_counts_only_if_something_can_see_it(writer, reader, writes, tmp_path):
    export(tmp_path, writer, others={"read": reader}, n=0.0, other=0.0)
    signatures = load(tmp_path)[0].signatures
    assert [name for name in signatures if signatures[name].writes_state] == [
        "serving_default"
    ] * writes
    assert inspected(tmp_path).stateful is (None if writes else False)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_state_only_while_it_drops(training, tmp_path):
    layer, archive = keras.layers.LSTM(4, dropout=0.2), keras.export.ExportArchive()
    layer.build((None, 3, 2))
    archive.track(layer)
    spec = tf.TensorSpec([None, 3, 2])
    archive.add_endpoint("serve", lambda x: layer(x, training=training), [spec])
    archive.write_out(str(tmp_path), verbose=False)
    assert load(tmp_path)[0].signatures["serve"].writes_state == training
    assert inspected(tmp_path).stateful is (None if training else False)


def python_function(x, **_):
    return tf.numpy_function(np.abs, [tf.strings.to_number(x)], tf.float32, stateful=False)


def unsaved_weights(x, layer):
    return layer(tf.strings.to_number(x)[:, None])


def gpu_lstm(x, **_):
    state = tf.zeros([1, 1, 1])
    steps = tf.reshape(tf.strings.to_number(x), [-1, 1, 1])
    return tf.raw_ops.CudnnRNN(input=steps, input_h=state, input_c=state, params=tf.ones([16]))[0]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (python_function, "calls a Python function"),
        (unsaved_weights, "lacks the values of 2 variables"),
        (gpu_lstm, "CudnnRNN has no kernel for CPU"),
    ],
)
@pytest.mark.parametrize("warm", [True, False])
def test_a_signature_that_can_never_run_is_found_without_running_it(function, why, warm, tmp_path):
    """A made-up string is no number, so a run would fail before it got that far."""

    def exported(name, default, **others):
        layer = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        return export(tmp_path / name, default, vector(tf.string), others, layer=layer)

    for path in exported("1", function), exported("2", None, predict=function):
        with pytest.raises(ServingError, match=why):
            load(path, warmup=warm)
    problems = load(exported("3", lambda x, layer: x, predict=function), warmup=warm)[0].problems
    assert list(problems) == ["predict"]
    assert why in problems["predict"]


@pytest.mark.parametrize(
    ("function", "loads"),
    [
        (lambda x, w: tf.gather(w, tf.cast(x[:, 0], "int32") - 1), True),
        (lambda x, w: tf.reshape(x, [2, -1]) @ w, True),
        (lambda x, w: tf.io.read_file(tf.strings.as_string(x[0, 0])), True),
        (lambda x, w: x + tf.gather(w, tf.cast(w[0, 0], "int32") + 7), False),
        (lambda x, w: x + tf.strings.to_number(tf.io.read_file("/no/such/file")), False),
        (lambda x, w: tf.cast(tf.strings.as_string(x), "float32"), False),
        (
            lambda x, w: tf.nn.avg_pool3d(x[:, :, None, None, None], [1, 1, 1, 1, 9], 1, "VALID"),
            False,
        ),
    ],
)
def test_made_up_warmup_excuses_only_what_its_inputs_could_cause(function, loads, tmp_path):
    export(tmp_path, function, MATRIX, w=[[1.0]])
    if loads:
        assert not load(tmp_path)[0].problems
    else:
        with pytest.raises(ServingError, match="serving_default can never run"):
            load(tmp_path)


@pytest.mark.parametrize("filled", [False, True])
def test_a_table_that_is_never_filled_fails_the_load(filled, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, [None])
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], ["b"]), "")
        init = v1.tables_initializer() if filled else None
        v1.saved_model.simple_save(
            session, str(tmp_path / "1"), {"x": x}, {"y": table.lookup(x)}, init
        )
    with nullcontext() if filled else pytest.raises(ServingError, match="1 variables or tables"):
        assert not load(tmp_path / "1", warmup=False)[0].problems


def strides(x):
    """Never ends for a row of 0."""

    def walk(step):
        return tf.while_loop(lambda at: at < 3, lambda at: [at + step], [0])[0]

    return tf.map_fn(walk, x)


@pytest.mark.parametrize("batching", [None, {}])
def test_a_run_that_never_ends_is_cancelled(batching, tmp_path, monkeypatch):
    monkeypatch.setattr(warmup, "MADE_UP_SECONDS", 0.2)
    runner = Runner("m", 1, load(export(tmp_path, strides, vector(tf.int32)))[0], LoadOptions())
    assert outputs(answer(runner, "", [[2], [0]], batching, seconds=1)) == [
        [4],
        Code.DEADLINE_EXCEEDED,
    ]
    if batching is not None:
        assert outputs(answer(runner, "", [[0], [2]], {}, seconds=1))[1] == [4]
