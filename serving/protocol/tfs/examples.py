"""Classify and Regress: requests to serialized tf.Examples, and outputs to replies."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat, starmap
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from serving.core.tensors import STRING, Signature, Tensor, Tensors
from serving.errors import ServingError, invalid
from serving.protocol import json_tensor
from serving.protocol.wire import field, field_head, varint, varints

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_MANY = 4
_FLOAT = struct.Struct("<f")
_varint, _list_head = lru_cache(1 << 14)(varint), lru_cache(4096)(partial(field_head, 1))


def decode_rest(document: dict[str, Any]) -> tuple[list[bytes], bytes]:
    """The serialized examples and context."""
    examples, context = document.get("examples"), document.get("context", {})
    if type(examples) is not list or not examples:
        raise invalid('"examples" must be a list that is not empty.')
    rows = (len(examples) >= _MANY and _by_column(examples)) or list(map(_example, examples))
    return rows, _example(context) if context != {} else b""


def _by_column(examples: list[Any]) -> list[bytes]:
    """Empty unless all have the same features. Each loop over the examples is C's."""
    if set(map(type, examples)) != {dict} or len(set(map(len, examples))) > 1:
        return []
    columns: list[Iterable[bytes]] = []
    for name in examples[0]:
        try:
            values = list(map(itemgetter(name), examples))
            kinds, contents = _column(name, values)
        except (KeyError, OverflowError, ServingError):
            return []
        head = _cached_head if len(name) < 200 else _cached_head.__wrapped__
        columns += map(head, repeat(name), kinds, map(len, contents)), contents
    features = list(map(b"".join, zip(*columns, strict=True)))
    return list(map(bytes.__add__, map(_list_head, map(len, features)), features))


def _column(name: str, values: list[Any]) -> tuple[Iterable[int], Sequence[bytes]]:
    """Each example's kind of list, and its content, for one feature."""
    types = set(map(type, values))
    if types == {float}:
        return repeat(_FLOAT_LIST), list(map(_FLOAT.pack, values))
    if types == {int} and min(values) >= 0 and max(values) < 2**63:
        return repeat(_INT64_LIST), list(map(_varint, values))
    if types == {str}:
        texts = list(map(str.encode, values))
        return repeat(_BYTES_LIST), list(
            map(bytes.__add__, map(_list_head, map(len, texts)), texts)
        )
    is_matrix = types == {list} and len(set(map(len, values))) == 1
    if is_matrix and set(map(type, chain.from_iterable(values))) == {float}:
        return repeat(_FLOAT_LIST), list(starmap(struct.Struct(f"<{len(values[0])}f").pack, values))
    found = [_feature(name, value if type(value) is list else [value]) for value in values]
    return [kind for kind, _ in found], [content for _, content in found]


def _example(features: Any) -> bytes:
    if type(features) is not dict:
        raise invalid("Each example, and the context, must be an object.")
    parts: list[bytes] = []
    for name, value in features.items():
        kind, content = _feature(name, value if type(value) is list else [value])
        parts += _feature_head(name, kind, len(content)), content
    return field(1, b"".join(parts))


def _feature(name: str, values: list[Any]) -> tuple[int, bytes]:
    types = set(map(type, values))
    if not types:
        return 0, b""
    if float in types and types <= {float, int}:
        try:
            return _FLOAT_LIST, struct.pack(f"<{len(values)}f", *values)
        except OverflowError:
            return _FLOAT_LIST, np.array(values, np.float64).astype("<f4").tobytes()
    if types <= {int, bool}:
        if min(values) < -(2**63) or max(values) >= 2**63:
            raise invalid(f"The feature {name[:200]!r} is out of range for int64.")
        return _INT64_LIST, _varints(values)
    if types <= {str, dict}:
        return _BYTES_LIST, b"".join([field(1, json_tensor.to_bytes(value)) for value in values])
    raise invalid(f"The feature {name[:200]!r} must be a value or a flat list of one kind.")


def _varints(values: list[int]) -> bytes:
    if len(values) < 32:
        return b"".join([varint(value % 2**64) for value in values])
    return varints(np.array(values, np.int64))


def _feature_head(name: str, kind: int, size: int) -> bytes:
    """A Features map entry, up to the `size` bytes of its values."""
    return (_cached_head if len(name) < 200 else _cached_head.__wrapped__)(name, kind, size)


@lru_cache(4096)
def _cached_head(name: str, kind: int, size: int) -> bytes:
    head = field_head(1, size) if kind in (_FLOAT_LIST, _INT64_LIST) else b""
    if kind:
        head = field_head(kind, len(head) + size) + head
    head = field(1, name.encode()) + field_head(2, len(head) + size) + head
    return field_head(1, len(head) + size) + head


def decode_grpc(message: Any) -> tuple[list[bytes], bytes]:
    """The serialized examples and context of an outline of an Input message."""
    with_context = message.HasField("example_list_with_context")
    holder = message.example_list_with_context if with_context else message.example_list
    if not holder.examples:
        raise invalid("Input is empty: send at least one example.")
    return list(holder.examples), b"".join(holder.context) if with_context else b""


def as_tensor(examples: list[bytes], context: bytes, max_bytes: int) -> Tensor:
    if len(context) * len(examples) > max_bytes:
        raise invalid("With the context in each, the examples exceed --max_tensor_bytes.")
    # Joined messages merge, and the later one's features win.
    return np.fromiter(map(context.__add__, examples), STRING, len(examples))


def check_signature(signature: Signature, method: str) -> None:
    if signature.inputs.keys() != {"inputs"} or signature.inputs["inputs"].dtype != STRING:
        raise invalid('To take examples, a signature needs one string input, named "inputs".')
    names = signature.outputs.keys()
    if method == REGRESS and names != {"outputs"}:
        raise invalid('To regress, a signature needs one output, named "outputs".')
    if method == CLASSIFY and (len(names) > 2 or not names & {"classes", "scores"}):
        raise invalid('To classify, a signature needs the outputs "classes", "scores" or both.')


def classification(outputs: Tensors, count: int) -> tuple[Tensor, Tensor]:
    """Labels and scores, both of shape [count, classes]."""
    classes, scores = outputs.get("classes"), outputs.get("scores")
    for name, tensor, dtype in (("classes", classes, STRING), ("scores", scores, np.float32)):
        if tensor is not None and (tensor.dtype != dtype or tensor.shape[:-1] != (count,)):
            kind = "string" if name == "classes" else "float32"
            raise invalid(f"The output {name!r} must be {kind} of shape [{count}, classes].")
    if classes is None:
        classes = np.full(outputs["scores"].shape, b"", STRING)
    if scores is None:
        scores = np.zeros(classes.shape, np.float32)
    if classes.shape != scores.shape:
        raise invalid('The outputs "classes" and "scores" differ in shape.')
    return classes, scores


def regression(outputs: Tensors, count: int) -> Tensor:
    values = outputs["outputs"]
    if values.dtype != np.float32 or values.shape not in ((count,), (count, 1)):
        raise invalid(f'The output "outputs" must be float32 of shape [{count}] or [{count}, 1].')
    return values.reshape(count)


def encode_rest(method: str, outputs: Tensors, count: int) -> bytes:
    if method == REGRESS:
        return b'{"results":%b}' % json_tensor.encode(regression(outputs, count), "")
    classes, scores = classification(outputs, count)
    pairs = np.empty((*classes.shape, 2), object)
    pairs[..., 0] = classes
    numbers = map(orjson.Fragment, json_tensor.encode_rows(scores.ravel(), ""))
    pairs[..., 1] = np.fromiter(numbers, object, scores.size).reshape(scores.shape)
    return orjson.dumps({"results": pairs.tolist()}, default=json_tensor.text_or_b64)


def fill_result(method: str, outputs: Tensors, count: int, result: Any) -> None:
    """Write into a ClassificationResult or RegressionResult."""
    if method == REGRESS:
        rows = np.empty(count, [("head", "S3"), ("value", "<f4")])
        rows["head"], rows["value"] = b"\x0a\x05\x0d", regression(outputs, count)
        result.MergeFromString(rows.tobytes())
        return
    classes, scores = classification(outputs, count)
    if count >= _MANY and scores.size and (classes == classes[0]).all():
        entries = [_class_head(label) + bytes(4) for label in classes[0]]
        row = field(1, b"".join(entries))
        ends = len(row) - sum(map(len, entries)) + np.cumsum(list(map(len, entries)))
        table = np.tile(np.frombuffer(row, np.uint8), (count, 1))
        table[:, (ends[:, None] + np.arange(-4, 0)).ravel()] = np.ascontiguousarray(scores).view(
            np.uint8
        )
        result.MergeFromString(table.tobytes())
        return
    labels = classes.tolist()
    heads = {label: _class_head(label) for label in set(chain.from_iterable(labels))}
    for row, values in zip(labels, np.ascontiguousarray(scores).view("V4").tolist(), strict=True):
        pairs = map(bytes.__add__, map(heads.__getitem__, row), values)
        result.classifications.add().MergeFromString(b"".join(pairs))


def _class_head(label: bytes) -> bytes:
    """An entry of Classifications, up to the four bytes of its score."""
    inner = field(1, label.decode(errors="backslashreplace").encode()) + b"\x15"
    return field_head(1, len(inner) + 4) + inner
