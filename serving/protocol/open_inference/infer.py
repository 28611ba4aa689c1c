"""What an inference request is, over either protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from serving.core.routes import ModelSpec
from serving.core.tensors import DEFAULT_SIGNATURE, Run, Tensor, TensorSpec
from serving.errors import Code, ServingError, invalid
from serving.protocol.codec import Request, Served
from serving.protocol.tfs.predict import check_names, find_signature, in_order

SIGNATURE = "signature_name"  # A request parameter.
# Triton's parameters, by which a client learns that a request has had its last result.
WANTS_FINAL, FINAL = "triton_enable_empty_final_response", "triton_final_response"
_UNSUPPORTED = "shared_memory_region", "classification"


class InferRequest(Request, gc=False):
    id: str = ""
    as_raw: frozenset[str] = frozenset()  # The outputs that REST sends as bytes.
    wants_final: bool = False


def model_spec(name: str, version: str) -> ModelSpec:
    """A version that is not a number is a label."""
    if not (version.isascii() and version.isdecimal()):
        return ModelSpec(name, None, version or None)
    if len(version.lstrip("0")) > 19 or (number := int(version.lstrip("0") or "0")) >= 2**63:
        raise invalid("The version does not fit in an int64.")
    return ModelSpec(name, number)


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Refuse those that would change what the reply means."""
    for name in _UNSUPPORTED:
        if name in parameters:
            raise ServingError(Code.UNIMPLEMENTED, f"The parameter {name} is not supported.")


def read_run(
    served: Served,
    signature_name: str,
    inputs: Sequence[str],
    decode: Callable[[int, TensorSpec], Tensor],
    outputs: Sequence[str],
) -> Run:
    """`decode` gives the input at a place in the request."""
    name = signature_name or DEFAULT_SIGNATURE
    signature = find_signature(served.signatures, name, Code.INVALID_ARGUMENT)
    check_names(inputs, signature)
    if len(set(inputs)) != len(inputs):
        raise invalid("An input is given twice.")
    if len(signature.outputs.keys() & outputs) != len(outputs):
        raise invalid(f"outputs may name each of {sorted(signature.outputs)} once.")
    tensors = {}
    for place, key in enumerate(inputs):
        try:
            tensors[key] = decode(place, signature.inputs[key])
        except ServingError as error:
            raise ServingError(error.code, f"Input {key!r}: {error}") from error
    return name, in_order(tensors, signature), tuple(outputs) or signature.output_names
