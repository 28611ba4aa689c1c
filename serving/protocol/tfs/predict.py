"""What Predict is, over either protocol."""

from collections.abc import Collection, Mapping

from serving.core.tensors import Signature, Tensors
from serving.errors import Code, ServingError, invalid

Signatures = Mapping[str, Signature]


def find_signature(signatures: Signatures, name: str, code: Code) -> Signature:
    if name not in signatures:
        message = f'Serving signature name: "{name[:200]}" not found in signature def.'
        raise ServingError(code, f"{message} This version has {sorted(signatures)}.")
    return signatures[name]


def check_names(sent: Collection[str], signature: Signature) -> None:
    missing = signature.inputs.keys() - signature.defaults.keys() - set(sent)
    unknown = sorted(set(sent) - signature.inputs.keys())[:10]
    if missing or unknown:
        problem = f"Missing: {sorted(missing)}" if missing else f"Unknown: {unknown}"
        raise invalid(f"The signature's inputs are {sorted(signature.inputs)}. {problem}.")


def in_order(inputs: Tensors, signature: Signature) -> Tensors:
    """With the defaults, and always in one order, so that equal calls share a session callable."""
    given = {**signature.defaults, **inputs}
    return {name: given[name] for name in signature.inputs}
