"""The quick decoders give just what the general ones give, or leave a call to them."""

import base64
import json
from contextlib import suppress

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from serving.core.tensors import STRING, Signature, TensorSpec
from serving.errors import ServingError
from serving.protocol import protos, tensor_proto
from serving.protocol.tfs import examples, grpc_predict, rest_predict
from tests.serving.protocol.test_tensors import bits

KINDS = "f4", "f4", "f2", "i8", "i8", "i1", "u8", "?", "O", "O"
SPECS = {f"x{i}": TensorSpec(np.dtype(kind), (-1,)) for i, kind in enumerate(KINDS)}
SPECS["pair"] = TensorSpec(np.dtype("f8"), (-1, 2))
SIGNATURES = {"serving_default": Signature(SPECS, {})}


def tensor(spec, rows):
    words = st.text(max_size=3).map(str.encode) if spec.dtype == STRING else None
    finite = {"allow_nan": False, "allow_infinity": False} if spec.dtype.kind == "f" else words
    return arrays.arrays(spec.dtype, (rows, *spec.shape[1:]), elements=finite)


def calls(rows):
    inputs = st.fixed_dictionaries({name: tensor(spec, rows) for name, spec in SPECS.items()})
    return st.lists(inputs, min_size=1, max_size=3)


CALLS = st.integers(1, 3).flatmap(calls)


def serialized(inputs, random):
    """With its inputs in any order."""
    names = random.sample(list(inputs), len(inputs))
    parts = [protos.PredictRequest(inputs={n: tf.make_tensor_proto(inputs[n])}) for n in names]
    return b"".join(part.SerializeToString() for part in parts)


def joined(each_call):
    return {name: bits(np.concatenate([each[name] for each in each_call])) for name in SPECS}


def as_bits(run):
    return {name: bits(value) for name, value in run[1].items()}


@given(CALLS, st.randoms(use_true_random=False))
def test_grpc_calls_are_decoded_as_one(sent, random):
    bodies = [memoryview(serialized(each, random)) for each in sent]
    run = grpc_predict.Decoder(SIGNATURES, 1 << 20).decode_alike(bodies)
    assert (list(run[1]), as_bits(run)) == (list(SPECS), joined(sent))


@settings(max_examples=300)
@given(CALLS, st.randoms(use_true_random=True))
def test_a_damaged_grpc_call_never_shifts_values_to_another(sent, random):
    bodies = [bytearray(serialized(each, random)) for each in sent]
    decoder = grpc_predict.Decoder(SIGNATURES, 1 << 20)
    for _ in range(20):
        damaged = [bytearray(body) for body in bodies]
        victim = random.choice(damaged)
        victim[random.randrange(len(victim))] ^= 1 << random.randrange(8)
        if run := decoder.decode_alike(list(map(bytes, damaged))):
            assert as_bits(run) == joined([decoder._parse(bytes(b), {})[1] for b in damaged])


def test_values_cannot_move_between_inputs_of_one_shape():
    request = protos.PredictRequest()
    for name, spec in SPECS.items():
        empty = np.full((2, *spec.shape[1:]), b"" if spec.dtype == STRING else 0, spec.dtype)
        request.inputs[name].MergeFromString(tensor_proto.encode(empty))
    decoder = grpc_predict.Decoder(SIGNATURES, 1 << 20)
    assert decoder.decode_alike([request.SerializeToString()])
    request.inputs["x3"].int64_val[:], request.inputs["x4"].int64_val[:] = [1, 2, 3], [4]
    assert not decoder.decode_alike([request.SerializeToString()])


def rows_of(inputs):
    columns = [value.tolist() for value in inputs.values()]
    return [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]


def body_of(rows):
    return json.dumps({"instances": rows}, default=bytes.decode).encode()


def outcome(decoder, body):
    try:
        return as_bits(decoder.decode(body)[0])
    except ServingError as error:
        return error.message


ODD = None, True, 1.5, 2**63, -1, 300, 10**30, "a", {"b64": "YQ=="}, [], [1], [1, 2, 3], 1e300


@given(CALLS, st.sampled_from(list(SPECS)))
def test_rest_rows_are_decoded_as_one_and_odd_ones_as_ever(sent, name):
    bodies, decoder = [body_of(rows_of(each)) for each in sent], rest_predict.Decoder(SIGNATURES)
    decoder.decode(bodies[0])
    run, sizes = decoder.decode_rows(bodies)
    assert (as_bits(run), sizes) == (joined(sent), [len(each["x0"]) for each in sent])
    for value in ODD:
        rows = rows_of(sent[0])
        rows[-1][name] = value
        decoder.decode(bodies[0])
        general = outcome(rest_predict.Decoder(SIGNATURES), body_of(rows))
        assert outcome(decoder, body_of(rows)) == general


VALUES = st.sampled_from(
    [
        st.floats(allow_nan=False),
        st.integers(-3, 2**63 - 1),
        st.integers(0, 300),
        st.text(max_size=200),
        st.lists(st.floats(-9, 9), min_size=2, max_size=2),
        st.lists(st.integers(0, 9), max_size=2),
        st.booleans() | st.floats(0, 1),
    ]
)


@given(
    st.dictionaries(st.text(max_size=3), VALUES, max_size=4).flatmap(
        lambda columns: st.lists(st.fixed_dictionaries(columns), min_size=4, max_size=6)
    )
)
def test_examples_by_column_are_those_by_row(rows):
    by_column, by_row = examples.decode_rest({"examples": rows})[0], map(examples._example, rows)
    parse = tf.train.Example.FromString
    assert list(map(parse, by_column)) == list(map(parse, by_row))


def test_classes_that_every_row_shares():
    scores = np.arange(10, dtype="f").reshape(5, 2)
    classes, result = (
        np.array([[b"a", b"b" * 200]] * 5, STRING),
        protos.ClassificationResponse().result,
    )
    examples.fill_result(examples.CLASSIFY, {"scores": scores, "classes": classes}, 5, result)
    got = [[(each.label, each.score) for each in row.classes] for row in result.classifications]
    assert got == [[("a", a), ("b" * 200, b)] for a, b in scores]


def sole(dtype):
    return {name: Signature({"x": TensorSpec(np.dtype(dtype), None)}, {}) for name in ("a", "b")}


def in_rows(rows, signature="a", key="instances"):
    return json.dumps({key: rows, "signature_name": signature}).encode()


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.floats()), min_size=1), min_size=1))
def test_rest_arrays_are_decoded_as_one(sent):
    bodies, decoder = list(map(in_rows, sent)), rest_predict.Decoder(sole("f4"))
    run, sizes = decoder.decode_together(bodies)
    each = [decoder.decode(body)[0][1]["x"] for body in bodies]
    assert (bits(run[1]["x"]), sizes) == (bits(np.concatenate(each)), list(map(len, sent)))


@pytest.mark.parametrize(
    "other", [in_rows([[1, 2]], "b"), in_rows([[1, 2]], key="inputs"), in_rows([[1]]), in_rows([1])]
)
def test_unalike_rest_calls_are_not_joined(other):
    found = None
    with suppress(ValueError):
        found = rest_predict.Decoder(sole("f4")).decode_together([in_rows([[1, 2]]), other])
    assert found is None


@settings(max_examples=500)
@given(
    st.text("AQz9+/-_= \n", max_size=9) | st.binary().map(lambda b: base64.b64encode(b).decode())
)
def test_base64_rows_are_read_as_ever(text):
    decoder = rest_predict.Decoder(sole("O"))
    for row in {"b64": text}, {"b64": text, "x": 1}, {"x": text}, text, [{"b64": text}]:
        decoder.decode(usual := in_rows([{"b64": "YQ=="}]))
        assert decoder.decode_rows([usual])
        body = in_rows([{"b64": ""}, row])
        assert outcome(decoder, body) == outcome(rest_predict.Decoder(sole("O")), body)


@given(CALLS, st.lists(st.sampled_from(list(SPECS)), min_size=1, unique=True), st.floats(width=32))
def test_rest_replies_are_encoded_as_one(sent, names, value):
    sent[0]["x0"][0] = value
    results = [{name: each[name] for name in names} for each in sent]
    outputs = {name: np.concatenate([each[name] for each in results]) for name in names}
    bodies = rest_predict.encode_apart(outputs, [len(each["x0"]) for each in sent])
    assert bodies == [rest_predict.encode(each, by_row=True) for each in results]
