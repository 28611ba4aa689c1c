import json
import math
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from serving.core.tensors import STRING, Signature, TensorSpec, is_float
from serving.errors import ServingError
from serving.protocol import (
    framing,
    json_arrays,
    json_document,
    json_tensor,
    protos,
    tensor_proto,
    tfrecord,
)
from serving.protocol.signature import NUMPY_TYPES
from serving.protocol.tfs import examples, grpc_predict, rest_predict

DTYPES = tuple(NUMPY_TYPES.values())
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@st.composite
def tensors(draw, dtypes=DTYPES):
    """Any bit pattern at all."""
    dtype, shape = draw(st.sampled_from(dtypes)), draw(SHAPES)
    if dtype == STRING or dtype.kind == "b":
        return draw(arrays.arrays(dtype, shape, elements=st.binary() if dtype == STRING else None))
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


def bits(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.tolist() if tensor.dtype == STRING else tensor.tobytes(),
    )


def from_rest(body, *settings):
    return rest_predict.Decoder(*settings).decode(body)


def signatures(**dtypes):
    specs = {name: TensorSpec(np.dtype(dtype)) for name, dtype in dtypes.items()}
    return {"serving_default": Signature(specs, specs)}


@settings(max_examples=400)
@given(tensors(), st.booleans())
def test_any_tensor_survives_grpc(tensor, as_content):
    reply = PredictResponse.FromString(grpc_predict.encode({"x": tensor}, b"", as_content))
    request = PredictRequest(inputs=reply.outputs).SerializeToString()
    decoder = grpc_predict.Decoder(signatures(x=tensor.dtype), 1 << 20)
    for _ in range(2):  # The second time, its layout is known.
        assert bits(decoder.decode(memoryview(request))[1]["x"]) == bits(tensor)


@given(tensors())
def test_tensorflow_reads_what_we_write_and_we_read_what_it_writes(tensor):
    if tensor.dtype.kind not in "Oiub":
        with np.errstate(invalid="ignore"):
            tensor = np.where(np.isnan(tensor), tensor.dtype.type(1), tensor)
    ours = tf.io.parse_tensor(tensor_proto.encode(tensor), tf.as_dtype(tensor.dtype))
    assert bits(np.asarray(ours.numpy(), tensor.dtype)) == bits(tensor)
    theirs = protos.TensorProto.FromString(tf.io.serialize_tensor(ours).numpy())
    assert bits(tensor_proto.decode(theirs, 1 << 20)) == bits(tensor)


def test_a_known_layout_is_not_mistaken_for_another_of_the_same_size():
    decoder = grpc_predict.Decoder(signatures(a="f4", b="f4"), 1 << 20)
    for seed, shapes in enumerate([((2, 3), (4,)), ((3, 2), (4,)), ((4,), (2, 3)), ((2, 3), (4,))]):
        sent = {
            k: np.random.default_rng(seed).random(s, "f") for k, s in zip("ab", shapes, strict=True)
        }
        request = PredictRequest(inputs={k: tf.make_tensor_proto(v) for k, v in sent.items()})
        got = decoder.decode(request.SerializeToString(deterministic=True))[1]
        assert {k: bits(v) for k, v in got.items()} == {k: bits(v) for k, v in sent.items()}


def test_a_large_tensor_is_a_view_of_the_body():
    body = PredictRequest(
        inputs={"x": tf.make_tensor_proto(np.ones(99_999, "f"))}
    ).SerializeToString()
    tensor = grpc_predict.Decoder(signatures(x="f4"), 1 << 20).decode(memoryview(body))[1]["x"]
    assert np.shares_memory(tensor, np.frombuffer(body, "B"))


@settings(max_examples=400)
@given(tensors(tuple(t for t in NUMPY_TYPES.values() if t.kind != "c")))
def test_any_tensor_survives_rest(tensor):
    body = rest_predict.encode({"x": tensor}, False).replace(b"outputs", b"inputs", 1)
    got = from_rest(body, signatures(x=tensor.dtype))[0][1]["x"]
    if not tensor.size:  # JSON has no way to write the sizes that follow a 0.
        tensor = tensor.reshape(tensor.shape[: tensor.shape.index(0) + 1])
    if is_float(tensor.dtype):  # JSON has one NaN.
        with np.errstate(invalid="ignore"):
            got, tensor = (np.where(np.isnan(t), t.dtype.type("nan"), t) for t in (got, tensor))
    assert bits(got) == bits(tensor)


def reference(value, dtype):
    """The contract, one value at a time."""
    if isinstance(value, list):
        parts = [reference(item, dtype) for item in value]
        if len({part.shape for part in parts}) > 1:
            raise ValueError("ragged")
        return np.stack(parts) if parts else np.empty(0, dtype)
    if dtype.kind == "f" and type(value) in (int, float):
        return np.array(float(value)).astype(dtype)
    if type(value) is int and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return np.array(value, dtype)
    raise ValueError("wrong type")


EXTREMES = st.sampled_from([-(2**63) - 1, -(2**63), 2**63 - 1, 2**63, 2**64 - 1, 2**64, 128, -1])
LEAVES = st.one_of(
    st.integers(0, 9),
    st.integers(0, 9),
    EXTREMES,
    st.floats(),
    st.sampled_from([True, None, "1", "],["]),
)
NESTED = st.one_of(
    st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3), max_leaves=10),
    st.lists(
        st.lists(st.lists(st.integers(0, 9), max_size=2), min_size=1, max_size=2),
        min_size=1,
        max_size=3,
    ),
    arrays.arrays(st.sampled_from(["i8", "u8", "f8", "i1"]), SHAPES).map(np.ndarray.tolist),
)


@settings(max_examples=1500)
@given(
    NESTED,
    st.sampled_from(["f4", "f8", "i1", "i8", "u8"]).map(np.dtype),
    st.sampled_from(["inputs", "rows"]),
    st.sampled_from([0, 40_000]),
)
def test_both_json_paths_agree_with_a_plain_reference(value, dtype, form, padding):
    if form == "rows":
        value = value if isinstance(value, list) and value else [value]
        document = {"instances": [{"x": row} for row in value]}
    else:
        document = {"inputs": value}
    body = json.dumps(document).encode() + b" " * padding
    try:
        expected = bits(reference(json.loads(json.dumps(value)), dtype))
    except ValueError:
        with pytest.raises(ServingError):
            from_rest(body, signatures(x=dtype))
    else:
        assert bits(from_rest(body, signatures(x=dtype))[0][1]["x"]) == expected


@settings(max_examples=1500)
@given(
    NESTED,
    st.sampled_from(["f4", "i1", "i8", "u8"]).map(np.dtype),
    st.integers(1, 9),
    st.booleans(),
)
def test_an_array_parsed_in_pieces_agrees_with_a_plain_reference(value, dtype, piece, spaced):
    text = json.dumps([value], separators=None if spaced else (",", ":")).encode()
    assume(b'"' not in text)
    span = json_arrays.Span(text, 0, len(text))
    with patch.object(json_arrays, "PIECE_BYTES", piece):
        try:
            expected = reference(json.loads(text), dtype)
        except ValueError:
            with pytest.raises(ServingError):
                json_tensor.decode(span, dtype)
        else:
            assume(expected.size)
            assert bits(json_tensor.decode(span, dtype)) == bits(expected)


@pytest.mark.parametrize(
    "form",
    [
        b'{"inputs":[%b0]}',
        b'{"instances":[{"x":[%b0]}], "a": "[\\"["}',
        b'{"inputs":{"x":[[%bNaN]]}}',
    ],
)
def test_a_huge_body_takes_little_more_memory_than_its_tensor(form):
    body = form % (b"0," * 5_000_000)
    tracemalloc.start()
    tensor = from_rest(body, signatures(x="f4"))[0][1]["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tensor.size, peak < 3 * tensor.nbytes) == (5_000_001, True)


def test_a_huge_body_of_small_objects_is_refused_before_it_is_parsed():
    body = b'{"instances":[%b{"x":0}]}' % (b'{"x":0},' * 1_000_000)
    with pytest.raises(ServingError, match="--max_tensor_bytes"):
        from_rest(body, signatures(x="f4"), 64 << 20)


def test_a_large_body_is_not_trusted_for_how_it_starts():
    def decode(text):
        return from_rest(text + b" " * 9000, signatures(x="f4"))[0][1]["x"].tolist()

    assert decode(b'{"inputs":[[1,2]]}') == decode(b'{"instances":[[1,2] ]}') == [[1, 2]]
    assert decode(rb'{"inputs":{"x\u0000":[7],"x":[8]},"inputs\u0000":[9]}') == [8]
    for bad in (
        b'{"inputs":[[1],[]]}',
        b'{"inputs":[[1],2]}',
        b'{"inputs":[[1,[2]]]}',
        b'{"inputs":[[1,null]]}',
        b'{"inputs":[[1]],"signature_name":"other"}',
        rb'{"inputs\u0000":[[1],[2]]}',
    ):
        with pytest.raises(ServingError):
            decode(bad)


def test_large_arrays_take_the_fast_path():
    rows = [{"a": np.ones((40, 40)).tolist(), "b": [1] * 900}] * 3
    document = json_document.parse_large(
        json.dumps({"signature_name": "s", "instances": rows}).encode()
    )
    assert document["instances"][2]["a"].shape == (40, 40)


@pytest.mark.parametrize(
    "value", ["[[1,2],[3],[4,5,6]]", "[[1],[]]", "[[1,2],3,4]", "[[[1],[2]],[[3,4]]]"]
)
def test_ragged_lists_with_the_right_count_are_refused(value):
    with pytest.raises(ServingError, match="rectangular"):
        from_rest(b'{"inputs":%b}' % value.encode() + b" " * 9000, signatures(x="f4"))


def test_non_finite_words_inside_strings_stay_text():
    document = json_document.parse(rb'{"a": ["Inf", "\"NaN\\", Inf, -Inf]}')
    assert document == {"a": ["Inf", '"NaN\\', math.inf, -math.inf]}


def test_output_names_stay_text():
    reply = rest_predict.encode({'%b"': np.array([1]), "%s": np.array([np.nan])}, True)
    assert reply == rb'{"predictions":[{"%b\"":1,"%s":NaN}]}'


@given(
    st.dictionaries(
        st.text(),
        st.one_of(
            st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=80),
            st.lists(st.floats(width=32, allow_nan=False), min_size=1),
            st.lists(st.text(), min_size=1),
        ),
        max_size=4,
    )
)
def test_examples_are_what_protobuf_would_write(features):
    (serialized,), _ = examples.decode_rest({"examples": [features]})
    parsed = tf.train.Example.FromString(serialized).features.feature
    got = {
        name: list(getattr(each, each.WhichOneof("kind")).value) for name, each in parsed.items()
    }
    assert got == {
        k: [v.encode() if isinstance(v, str) else v for v in vs] for k, vs in features.items()
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": 1, "tensor_shape": {"dim": [{"size": 2**30}]}, "float_val": [1]},
        {"dtype": 1, "tensor_shape": {"dim": [{"size": 0}, {"size": 2**62}]}},
        {"dtype": 7, "tensor_shape": {"dim": [{"size": 1000}]}, "string_val": [b"x" * 10_000]},
    ],
)
def test_a_small_message_cannot_expand_past_the_limit(fields):
    with pytest.raises(ServingError, match="max_tensor_bytes"):
        tensor_proto.decode(protos.TensorProto(**fields), 1 << 20)


def test_gzip_cannot_expand_past_the_limit():
    import gzip

    with pytest.raises(ServingError, match="limit of 1000 bytes"):
        framing.decompress(gzip.compress(bytes(10_000_000)), b"gzip", 1000)


def test_tfrecords_match_tensorflows(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "f")) as writer:
        writer.write(b"one"), writer.write(b"")
    data = (tmp_path / "f").read_bytes()
    assert list(tfrecord.decode(data)) == [b"one", b""]
    with pytest.raises(ServingError, match="corrupt"):
        list(tfrecord.decode(data[:-1]))


def test_bytes_that_are_not_text_come_out_as_base64():
    assert json_tensor.encode(np.array([b"a", b"\xff"], object), "y") == b'["a",{"b64":"/w=="}]'


def test_a_classification_keeps_each_label_with_its_score():
    result = protos.ClassificationResponse().result
    outputs = {
        "classes": np.array([[b"a", b""], [b"\xff", b"a" * 200]], object),
        "scores": np.float32([[0.5, 2], [0, -1]]).T,
    }
    examples.fill_result(examples.CLASSIFY, outputs, 2, result)
    found = [[(each.label, each.score) for each in row.classes] for row in result.classifications]
    assert found == [[("a", 0.5), ("", 0)], [("\\xff", 2), ("a" * 200, -1)]]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8", "f2"])
@pytest.mark.parametrize("most", [1, 2, 256])
def test_many_integers_are_packed_as_protobuf_packs_them(dtype, most):
    noise = np.random.default_rng(0).integers(most, size=16_000, dtype="u1").view(dtype)
    ours = tensor_proto.encode(noise)
    parsed = protos.TensorProto.FromString(ours)
    assert (parsed.SerializeToString(), bits(tensor_proto.decode(parsed, 1 << 20))) == (
        ours,
        bits(noise),
    )
