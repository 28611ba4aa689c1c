"""Ordinary models are proven, and the ways to mix rows are named."""

import keras
import pytest
import tensorflow as tf
from keras import Input, layers

from serving.core.tensors import Independence
from serving.loaders.tensorflow import facts, runtime
from serving.loaders.tensorflow.graph import Graph
from tests.support.engine import export, vector


def analysed(path):
    graph = Graph.parse((path / "saved_model.pb").read_bytes(), ["serve"])
    return facts.analyse(graph, runtime.op_def).signatures["serving_default"]


def vectorizer(**settings):
    layer = layers.TextVectorization(**settings)
    layer.adapt(["a b c", "d e a"])
    return layer


def attention():
    ids = Input((None,), dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=True)(ids)
    y = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    y = layers.AdditiveAttention()([layers.Attention()([y, x]), x])
    return keras.Model(ids, layers.GlobalAveragePooling1D()(layers.LayerNormalization()(y)))


KERAS = {
    "dense": lambda: [Input((3,)), layers.Dense(4, "gelu"), layers.Dense(2, "softmax")],
    "convolutional": lambda: [
        Input((16, 16, 3)),
        layers.Resizing(12, 12),
        layers.Conv2D(4, 3, dilation_rate=2),
        layers.BatchNormalization(),
        layers.GroupNormalization(2),
        layers.Conv2DTranspose(3, 3, 2),
        layers.UpSampling2D(),
        layers.SeparableConv2D(2, 3),
        layers.MaxPooling2D(),
        layers.Flatten(),
    ],
    "recurrent": lambda: [
        Input((None,), dtype="int32"),
        layers.Embedding(10, 4, mask_zero=True),
        layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.2)),
        layers.SimpleRNN(4, return_sequences=True),
        layers.GRU(3, recurrent_dropout=0.1),
    ],
    "lookups": lambda: [
        Input((2,), dtype="string"),
        layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=2),
        layers.Hashing(5),
        layers.CategoryEncoding(5, "multi_hot"),
    ],
    "attention": lambda: [Input((None,), dtype="int32"), attention()],
    "tokens": lambda: [
        Input((1,), dtype="string"),
        vectorizer(output_sequence_length=5),
        layers.Embedding(9, 2),
    ],
    "n-grams": lambda: [Input((1,), dtype="string"), vectorizer(output_mode="tf_idf", ngrams=2)],
}


@pytest.mark.parametrize("name", KERAS)
def test_keras_models_are_proven_and_stateless(name, tmp_path):
    keras.Sequential(KERAS[name]()).export(str(tmp_path), verbose=False)
    found = analysed(tmp_path)
    assert (found.rows.verdict, found.rows.why) == (Independence.PROVEN, "")
    assert not found.writes_state
    assert not found.open_ended


def photos(x, w):
    def decode(data):
        image = tf.io.decode_image(data, 3, expand_animations=False)
        return tf.image.resize(tf.image.central_crop(image, 0.9), (8, 8)) / 255

    images = tf.map_fn(decode, x, fn_output_signature=tf.float32)
    return tf.reshape(images, [-1, 192])[:, :3] @ w


def examples(x, w):
    kinds = {
        "fixed": tf.io.FixedLenFeature([2], tf.float32),
        "sparse": tf.io.VarLenFeature(tf.int64),
        "ragged": tf.io.RaggedFeature(tf.int64),
    }
    fixed, sparse, ragged = map(tf.io.parse_example(x, kinds).get, kinds)
    counts = tf.reduce_sum(tf.sparse.to_dense(sparse), 1) + tf.sparse.reduce_sum(sparse, 1)
    embedded = tf.nn.safe_embedding_lookup_sparse(w, sparse)
    return (
        fixed
        + embedded
        + tf.reduce_mean(tf.gather(w, ragged), 1)
        + tf.cast(counts, "float32")[:, None]
    )


@pytest.mark.parametrize("function", [photos, examples])
def test_decoding_inside_the_graph_is_proven(function, tmp_path):
    export(tmp_path, function, vector(tf.string), w=[[1.0, 2.0]] * 3)
    assert analysed(tmp_path).rows.why == ""


@pytest.mark.parametrize(
    ("function", "dtype", "why"),
    [
        (lambda x: x - tf.reduce_mean(x), "float32", "Mean works across rows"),
        (tf.nn.softmax, "float32", "Softmax works across rows"),
        (lambda x: x / tf.cast(tf.size(x), "float32"), "float32", "Cast works across rows"),
        (lambda x: tf.scan(tf.add, x), "float32", "works across rows"),
        (lambda x: x[:, None] * x, "float32", "Mul works across rows"),
        (lambda x: tf.range(tf.size(x)), "float32", "Range counts the rows before it"),
        (lambda x: tf.tile(x, [2]), "float32", "Tile works across rows"),
        (lambda x: x[x > 0], "float32", "depends on the data"),
        (lambda x: tf.strings.split(x).flat_values, "string", "StringSplitV2 depends on the data"),
        (lambda x: tf.strings.split(x).to_tensor(), "string", "depends on other rows"),
        (lambda x: (y := tf.math.zeta(x, x)) - tf.reduce_max(y), "float32", "Max works across"),
        (lambda x: x[tf.math.zeta(x, x) > 0], "float32", "Where depends on the data"),
    ],
)
def test_what_mixes_rows_is_named(function, dtype, why, tmp_path):
    rows = analysed(export(tmp_path, function, vector(dtype))).rows
    assert rows.verdict is Independence.MIXED
    assert why in rows.why


def checks_any(x):
    with tf.control_dependencies([tf.Assert(tf.reduce_sum(tf.cast(x > 0, "int32")) > 0, [x])]):
        return tf.identity(x)


@pytest.mark.parametrize(
    ("function", "spec", "why"),
    [
        (lambda x: tf.math.zeta(x, x), None, "Zeta"),
        (lambda x: x + tf.random.normal([]), None, "RandomStandardNormal"),
        (lambda x: tf.add(x, [1.0, 2.0]), None, "AddV2"),
        (lambda x: x * 2, tf.TensorSpec([4], name="x"), "a fixed number of rows"),
        (checks_any, None, "Sum"),
    ],
)
def test_the_rest_is_not_proven(function, spec, why, tmp_path):
    rows = analysed(export(tmp_path, function, spec)).rows
    assert rows.verdict is not Independence.PROVEN
    assert why in rows.why


def test_an_input_of_any_rank_is_proven_rank_by_rank(tmp_path):
    rows = analysed(export(tmp_path, tf.nn.softmax, tf.TensorSpec(None, name="x"))).rows
    assert (rows.verdict, rows.ranks) == (Independence.PROVEN, {2, 3, 4})
