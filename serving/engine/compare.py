"""Compares a candidate's outputs with the reply that the serving version gave."""

from typing import Any

import numpy as np

from serving.engine.requests import Request
from serving.errors import ServingError
from serving.protocol import examples, json_document, json_tensor, protos, tensor_proto
from serving.protocol.messages import Difference, Method
from serving.protocol.signature import STRING, Tensor, Tensors, is_float


def non_finite(results: list[Tensors]) -> bool:
    tensors = (tensor for outputs in results for tensor in outputs.values())
    return any(is_float(t.dtype) and not np.isfinite(t).all() for t in tensors)


def read_reply(request: Request, body: bytes, like: list[Tensors]) -> list[Tensors]:
    """The outputs in a reply. `like` gives the names and dtypes that JSON leaves out."""
    method = Method(request.method)
    if method is Method.PREDICT:
        outputs = protos.PredictResponse.FromString(body).outputs
        return [{name: tensor_proto.decode(outputs[name], 1 << 40) for name in outputs}]
    if method is Method.REST_PREDICT:
        (value,) = json_document.parse(body).values()
        return [_read_predictions(value, like[0], request.by_row)]
    if method is Method.REST_REGRESS:
        return [{"outputs": np.array(json_document.parse(body)["results"], np.float32)}]
    if method is Method.REST_CLASSIFY:
        rows = json_document.parse(body)["results"]
        return [_classes([[(json_tensor.to_bytes(a), b) for a, b in row] for row in rows])]
    if method is Method.MULTI_INFERENCE:
        entries = protos.MultiInferenceResponse.FromString(body).results
        return [_read_result(getattr(entry, entry.WhichOneof("result"))) for entry in entries]
    kind = protos.RegressionResponse if method is Method.REGRESS else protos.ClassificationResponse
    return [_read_result(kind.FromString(body).result)]


def _read_predictions(value: Any, like: Tensors, by_row: bool) -> Tensors:
    first = value[0] if by_row and value else value
    named = type(first) is dict and not json_tensor.is_b64(first)
    if not named:
        columns = dict.fromkeys(like, value) if len(like) == 1 else {}
    else:
        columns = {name: [row[name] for row in value] for name in first} if by_row else value
    outputs = {}
    for name in columns.keys() & like.keys():
        try:
            outputs[name] = json_tensor.decode(columns[name], like[name].dtype)
        except ServingError:
            outputs[name] = np.empty(0, STRING)  # Another dtype: shows as a mismatch.
    return outputs


def _classes(rows: list[list[tuple[bytes, float]]]) -> Tensors:
    pairs = np.array(rows, object).reshape(len(rows), -1, 2)
    return {"classes": pairs[..., 0], "scores": pairs[..., 1].astype(np.float32)}


def _read_result(result: Any) -> Tensors:
    if hasattr(result, "regressions"):
        return {"outputs": np.array([each.value for each in result.regressions], np.float32)}
    rows = result.classifications
    return _classes([[(each.label.encode(), each.score) for each in row.classes] for row in rows])


def differences(
    request: Request, ours: list[Tensors], theirs: list[Tensors]
) -> dict[str, Difference]:
    found = {}
    for place, (outputs, reference) in enumerate(zip(ours, theirs, strict=True)):
        if request.tasks and request.tasks[place] == examples.REGRESS:
            outputs = {"outputs": examples.regression(outputs, request.examples)}
        for name in outputs.keys() & reference.keys():
            found[f"{request.runs[place][0]}/{name}"] = difference(outputs[name], reference[name])
    return found


def difference(ours: Tensor, theirs: Tensor) -> Difference:
    if ours.dtype != theirs.dtype or (ours.shape != theirs.shape and ours.size + theirs.size):
        return Difference(mismatched=1)
    if not ours.size:
        return Difference()
    if ours.dtype == STRING or ours.dtype.kind == "b":
        gaps = np.ravel(ours != theirs).astype(np.float64)
    else:
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        with np.errstate(invalid="ignore"):
            gaps = np.abs(ours.astype(wide).ravel() - theirs.astype(wide).ravel())
        gaps = gaps[np.isfinite(gaps)]
    found = Difference(0, float(gaps.max(initial=0)), float(gaps.sum()), gaps.size)
    if is_float(ours.dtype) and ours.ndim > 1 and ours.shape[-1] > 1:
        agree = ours.argmax(-1) == theirs.argmax(-1)
        found.rows, found.agreeing_rows = agree.size, int(agree.sum())
    return found
