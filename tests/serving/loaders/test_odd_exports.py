"""Exports that TensorFlow Serving loads, although they are odd, outdated or wrong."""

import json

import flatbuffers
import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.lite.python import schema_py_generated as schema

from serving.engine.runner import Runner
from serving.errors import Code
from serving.loaders.base import LoadOptions
from serving.protocol import protos
from tests.support.engine import answer, export, load, outputs, vector

v1 = tf.compat.v1


def runner(path, platform="tensorflow"):
    return Runner("m", 1, load(path, platform)[0], LoadOptions())


def tripled(path, edit=None):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None], "x")
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": tf.multiply(x, 3.0, "y")})
    saved = protos.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    if edit:
        meta = saved.meta_graphs[0]
        edit(
            {node.name: node for node in meta.graph_def.node}, meta.signature_def["serving_default"]
        )
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    return path


def with_gitkeep(path):
    (tripled(path) / "variables/.gitkeep").touch()


def strided(x):  # It never ends on a made-up 0.
    return tf.while_loop(lambda at: at < 3, lambda at: [at + x[0]], [0])[0][None]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: export(path, lambda x, w: w * x, tf.TensorSpec(None, name="x"), w=3.0),
        with_gitkeep,
        lambda path: tripled(
            path, lambda n, _: n["y"].attr["_output_shapes"].list.shape[0].dim.add(size=2)
        ),
        lambda path: tripled(path, lambda n, _: n["y"].attr["_output_shapes"].list.shape.add()),
        lambda path: tripled(path, lambda _, s: setattr(s.inputs["x"], "dtype", 7)),
        lambda path: tripled(path, lambda _, s: setattr(s.outputs["y"], "dtype", 0)),
        lambda path: tripled(path, lambda _, s: s.inputs["x"].tensor_shape.Clear()),
        lambda path: export(path, strided, vector(tf.int32)),
    ],
    ids=[
        "any rank",
        "gitkeep",
        "old shapes",
        "too many shapes",
        "input dtype",
        "output dtype",
        "input shape",
        "stride",
    ],
)
def test_it_loads_and_answers(write, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.engine.warmup.MADE_UP_SECONDS", 0.2)
    write(tmp_path / "1")
    assert outputs(answer(runner(tmp_path / "1"), "", [[1]])) == [[3]]


def test_regress_goes_by_the_graph_where_the_signature_declares_another_dtype(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, name="examples")
        x = v1.parse_example(examples, {"x": v1.FixedLenFeature([1], tf.float32)})["x"]
        definition = v1.saved_model.regression_signature_def(examples, x + 3)
        definition.inputs["inputs"].dtype = 1
        builder = v1.saved_model.Builder(str(tmp_path / "1"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": definition})
        builder.save()
    codec = (model := runner(tmp_path / "1")).codecs["rest/regress"]
    request = codec.decode(b'{"examples": [{"x": 2.0}]}')
    assert json.loads(codec.encode(request, model.run(request, 9))) == {"results": [5]}


@pytest.mark.parametrize("batching", [None, {}])
def test_bytes_in_an_ops_error_are_the_callers_fault(tmp_path, batching):
    model = runner(export(tmp_path, tf.strings.to_number, vector(tf.string)))
    bad, good = answer(model, "", [[{"b64": "/9j/4AAQ"}], ["7"]], batching)
    assert (bad.code, "\\xff" in bad.error().message, good.code) == (Code.INVALID_ARGUMENT, True, 0)


def test_sparse_and_ragged_tensors_are_served_by_their_components(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        sparse, ragged = v1.sparse_placeholder(tf.float32), v1.ragged.placeholder(tf.int32, 1, [])
        inputs, results = (
            {"s": sparse, "r": ragged},
            {"dense": tf.sparse.to_dense(sparse), "r": ragged * 2},
        )
        v1.saved_model.simple_save(session, str(tmp_path / "1"), inputs, results)
    given = {"s/indices": [[0, 1]], "s/values": [5], "s/dense_shape": [1, 2]}
    given |= {"r/flat_values": [1, 2, 3], "r/row_splits": [0, 2, 3]}
    model = runner(tmp_path / "1")
    expected = {"dense": [[0, 5]], "r/flat_values": [2, 4, 6], "r/row_splits": [0, 2, 3]}
    assert outputs(answer(model, "", [given, given], {})) == [expected] * 2
    shown = protos.SignatureDefMap.FromString(model.servable.signature_defs())
    assert set(shown.signature_def["serving_default"].inputs) == given.keys()


def test_a_tflite_models_signatures_in_its_metadata(tmp_path):
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tripled(tmp_path / "1"))).convert()
    model = schema.ModelT.InitFromPackedBuf(converted)
    graph = model.subgraphs[0]
    x, y = (graph.tensors[side[0]].name.decode() for side in (graph.inputs, graph.outputs))
    signature = protos.SignatureDef(method_name="m" * 200)
    signature.inputs["a"].name, signature.outputs["b"].name = x.removesuffix(":0"), y
    definition = signature.SerializeToString()
    flexible = flexbuffers.Builder()
    with flexible.Map():
        flexible.Key("own")
        flexible._WriteBlob(definition, append_zero=True, type_=flexbuffers.Type.STRING)
    model.buffers.append(buffer := schema.BufferT())
    model.metadata.append(entry := schema.MetadataT())
    buffer.data = np.frombuffer(flexible.Finish(), np.uint8)
    entry.name, entry.buffer = "signature_defs_metadata", len(model.buffers) - 1
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "1/model.tflite").write_bytes(builder.Output())
    (reply,) = answer(runner(tmp_path / "1", "tflite"), "own", [{"a": [1, 2]}])
    assert reply.body == b'{"outputs":[3.0,6.0]}'
