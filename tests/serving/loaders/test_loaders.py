import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from serving import machine
from serving.engine import ledger
from serving.errors import ServingError
from serving.loaders.base import WARMUP_FILE, LoadOptions, find_loader
from serving.loaders.tensorflow import copies
from serving.loaders.tensorflow.session_config import (
    may_want_one_thread,
    prefers_one_thread,
    session_config,
)
from serving.priority import at_low_priority, at_normal_priority
from serving.protocol import protos, tfrecord
from serving.sources.publish import check_export
from tests.conformance.make_models import save, signature, spec
from tests.support.engine import export, load, run, vector
from tests.support.models import write_table


@pytest.fixture
def copy(exports, tmp_path):
    return lambda *kind: shutil.copytree(exports.path(*kind), tmp_path / "copy")


NEEDED = ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]


@pytest.mark.parametrize("name", [*NEEDED, "assets/words.txt"])
def test_a_missing_file_is_named(copy, name):
    path = copy("vocabulary")
    (path / name).unlink()
    with pytest.raises(ServingError, match=f"{name} is missing"):
        load(path)


@pytest.mark.parametrize("name", NEEDED)
@pytest.mark.parametrize("part", [0, 0.5, 0.99])
def test_a_file_cut_short_is_named(copy, name, part):
    path = copy("vocabulary")
    os.truncate(path / name, int((path / name).stat().st_size * part))
    with pytest.raises(ServingError, match=name):
        check_export(path, "tensorflow", LoadOptions())


def test_a_model_without_variables_needs_no_checkpoint(copy):
    path = copy("echo")
    shutil.rmtree(path / "variables")
    assert run(load(path)[0], x=np.float32([3]))["y"] == 3


def test_wrong_tags_name_the_right_ones(exports):
    with pytest.raises(ServingError, match=r"\[\['serve'\]\].*--saved_model_tags"):
        load(exports.path("affine", 1), tags=("serve", "gpu"))


def test_keras_inside_a_module_is_refused_with_the_cure(tmp_path):
    root = tf.Module()
    root.model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    root.serve = tf.function(lambda x: root.model(x), input_signature=[spec("float32", None, 2)])
    tf.saved_model.save(root, str(tmp_path), signatures=root.serve)
    with pytest.raises(ServingError, match=r"model\.export"):
        load(tmp_path)


def test_a_missing_op_names_its_likely_package(copy):
    path = copy("affine", 1)
    model = protos.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    model.meta_graphs[0].graph_def.node.add(name="search", op="Scann>ScannSearch")
    (path / "saved_model.pb").write_bytes(model.SerializeToString())
    with pytest.raises(
        ServingError, match=r"ScannSearch.*pip install 'scann==1\.4\.2' 'tensorflow==2\.20"
    ):
        load(path)


def test_a_missing_op_inside_a_function_fails_the_load_too(copy):
    path = copy("affine", 1)
    data = (path / "saved_model.pb").read_bytes()
    (path / "saved_model.pb").write_bytes(data.replace(b"AddV2", b"IO>V2"))
    with pytest.raises(ServingError, match=r"IO>V2.*tensorflow_io"):
        load(path)


def test_compiled_functions_run_without_a_flag(tmp_path):
    double = tf.function(lambda x: x * 2, jit_compile=True)
    save(
        tmp_path,
        {"serving_default": signature(lambda x: {"y": double(x)}, x=spec("float32", None))},
    )
    assert run(load(tmp_path)[0], x=np.float32([4]))["y"] == 8


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        (b"junk", "corrupt"),
        (tfrecord.encode(b"") * 1001, "more than 1000"),
        (
            tfrecord.encode(protos.PredictionLog(session_run_log={}).SerializeToString()),
            "session_run_log",
        ),
        (tfrecord.encode(protos.PredictionLog(predict_log={}).SerializeToString()), "Missing"),
    ],
    ids=range(4),
)
def test_a_bad_warmup_file_fails_the_load(copy, records, problem):
    path = copy("affine", 1)
    (path / WARMUP_FILE).parent.mkdir()
    (path / WARMUP_FILE).write_bytes(records)
    with pytest.raises(ServingError, match=problem):
        load(path)
    assert load(path, warmup=False)


def test_freezing_keeps_the_results(exports):
    x = np.random.default_rng(5).normal(size=(7, 4)).astype("f")
    (frozen, note), (plain, off) = (
        load(exports.path("network"), freeze=on) for on in (True, False)
    )
    assert (note.split()[0], off) == ("froze", "not frozen: turned off")
    np.testing.assert_allclose(
        run(frozen, features=x)["output_0"], run(plain, features=x)["output_0"], rtol=1e-5
    )


def test_a_frozen_graph_shares_the_tables(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["c"], [2.0]), -1.0)
    export(
        tmp_path,
        lambda x, table, w: table.lookup(x)[:, None] @ w,
        vector(tf.string),
        table=table,
        w=[[10.0]],
    )
    servable, note = load(tmp_path)
    assert note.startswith("froze 1 ")
    assert run(servable, x=np.array([b"c", b"?"], object))["y"].tolist() == [[20], [-10]]


def test_freezing_falls_back_when_results_differ(tmp_path, monkeypatch):
    compute = copies.compute
    monkeypatch.setattr(copies, "compute", lambda *given: [each + 1 for each in compute(*given)])
    servable, note = load(export(tmp_path, lambda x, w: x[:, None] @ w, w=[[2.0]]))
    assert "would change" in note
    assert run(servable, x=np.float32([1]))["y"] == 2


def test_stateful_random_and_large_variables_are_not_frozen(exports, tmp_path):
    scale = tf.Variable(1.0)
    noisy = signature(lambda x: {"y": x + scale * tf.random.normal([1])}, x=spec("float32", None))
    save(tmp_path, {"serving_default": noisy}, scale=scale)
    for path in (exports.path("counter"), tmp_path, exports.path("heavy", 2)):
        assert load(path)[1].startswith("not frozen")


def test_tflite(exports, tmp_path):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(exports.path("affine", 5)))
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    for servable, _ in (load(tmp_path, "tflite"), load(tmp_path, prefer_tflite=True)):
        assert run(servable, x=np.float32([1, 2]))["y"].tolist() == [6, 7]
    with pytest.raises(ServingError, match="--prefer_tflite_model"):
        load(tmp_path)


def test_lookup_table(tmp_path):
    np.savez(tmp_path / "table.npz", keys=["é", "b"], values=np.float32([[1, 2], [3, 4]]))
    outputs = run(
        load(tmp_path, "lookup_table")[0], keys=np.array([b"b", b"?", "é".encode()], object)
    )
    assert outputs["values"].tolist() == [[3, 4], [0, 0], [1, 2]]
    assert outputs["found"].tolist() == [True, False, True]
    assert (
        run(load(write_table(tmp_path / "1", 1) / "1", "lookup_table")[0], keys=np.array([2]))[
            "values"
        ]
        == 3
    )


def test_session_config():
    chosen = session_config(LoadOptions(cpus=1.5, gpu_memory_fraction=0.25), 64)
    assert (
        chosen.intra_op_parallelism_threads,
        chosen.gpu_options.per_process_gpu_memory_fraction,
    ) == (2, 0.25)
    given = protos.ConfigProto(intra_op_parallelism_threads=3).SerializeToString()
    chosen = session_config(LoadOptions(session_config=given), 64)
    assert (chosen.intra_op_parallelism_threads, chosen.inter_op_parallelism_threads) == (3, 64)
    assert chosen.gpu_options.allow_growth
    assert chosen.gpu_options.per_process_gpu_memory_fraction == 0.98  # Not what is free now.


@pytest.mark.parametrize(
    ("options", "cpus", "size", "expected"),
    [
        ({}, 2, 1e6, True),
        ({"cpus": 2}, 64, 1e6, True),
        ({}, 64, 1e6, False),
        ({}, 2, 1e9, False),
        ({"session_config": b"\x10\x02"}, 2, 1e6, False),
    ],
)
def test_who_is_timed_with_one_thread(options, cpus, size, expected):
    assert may_want_one_thread(LoadOptions(**options), cpus, size) == expected


def test_two_threads_must_be_clearly_faster():
    pairs = (0.0005, 0.001), (0.055, 0.05), (0.08, 0.05), (0.00016, 0.0001)
    assert [prefers_one_thread(*pair) for pair in pairs] == [True, True, False, True]


@pytest.mark.parametrize("one", [True, False])
def test_either_session_has_the_tables_and_weights(exports, monkeypatch, one):
    monkeypatch.setattr("serving.loaders.tensorflow.session_servable.TINY_SECONDS", 0)
    monkeypatch.setattr(
        "serving.loaders.tensorflow.session_servable.prefers_one_thread", lambda *_: one
    )
    servable, _ = load(exports.path("vocabulary"), cpus=2)
    assert run(servable, x=np.array([b"c"], object))["y"] == 20


def test_a_cgroup_limits_memory_and_cpus(tmp_path, monkeypatch):
    files = {
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": "inactive_file 50",
        "cpu.max": "50000 100000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_groups", lambda _: [tmp_path])
    assert (machine.free_memory(), machine.cpus()) == (150, 1)
    with pytest.raises(ServingError, match="about 550 MB, and 0 MB are free"):
        ledger.reserved(ledger.estimate(500_000_000, False), tmp_path).__enter__()


def test_only_the_loading_thread_has_low_priority():
    def niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    usual = niceness()
    low, normal = at_low_priority(lambda: (niceness(), at_normal_priority(niceness)))
    assert low > normal == usual == niceness()


def test_a_load_leaves_a_cpu_alone_but_plans_for_all():
    def cpus():
        return len(os.sched_getaffinity(0))

    usual, planned = cpus(), machine.cpus()
    seen = at_low_priority(lambda: (cpus(), at_normal_priority(cpus), machine.cpus()))
    assert seen == (max(usual - 1, 1), usual, planned)
    with ThreadPoolExecutor(1) as left_running:
        at_low_priority(lambda: left_running.submit(cpus).result())
        assert left_running.submit(cpus).result() == usual


def test_a_tflite_model_that_writes_a_variable_is_stateful(exports):
    for kind, stateful in (("counter", True), ("network", False)):
        content = tf.lite.TFLiteConverter.from_saved_model(str(exports.path(kind))).convert()
        found = find_loader("tflite").inspect({"model.tflite": 1}, lambda _: content, LoadOptions())
        assert found.stateful == stateful


def test_a_fused_lstm_starts_each_call_afresh(tmp_path):
    # The converter fuses any function with these marks, whatever its body.
    marks = {"api_implements": "lstm_1", "time_major": False, "go_backwards": False}

    @tf.function(experimental_attributes=marks)
    def lstm(x, h, c, kernel, recurrent, bias):
        return h, x, h, c, tf.constant(0.0)

    def body(x):
        weights = tf.ones([2, 8]), tf.ones([2, 8]), tf.ones([8])
        return {"y": lstm(x, tf.zeros([1, 2]), tf.zeros([1, 2]), *weights)[1]}

    save(tmp_path, {"serving_default": signature(body, x=spec("float32", 1, 3, 2))})
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    (tmp_path / "model.tflite").write_bytes(content)
    servable, x = load(tmp_path, "tflite")[0], np.ones((1, 3, 2), "f")
    first = run(servable, x=x)["y"]
    assert first[0, 0, 0] < first[0, 2, 0]
    assert (run(servable, x=x)["y"] == first).all()


def test_a_tf1_export_with_only_local_variables(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None])
        y = x + v1.Variable(2.0, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        builder = v1.saved_model.Builder(str(tmp_path / "1"))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, main_op=v1.local_variables_initializer()
        )
        builder.save()
    assert run(load(tmp_path / "1")[0], x=np.float32([1]))["y"] == 3
