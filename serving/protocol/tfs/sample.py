"""An example predict body, from a model's metadata as REST gives it."""

from typing import Any

from serving.errors import unusable

_VALUES = {"DT_STRING": "", "DT_BOOL": False}


def sample_body(signatures: dict[str, Any]) -> dict[str, Any]:
    names = sorted(name for name in signatures if not name.startswith("__saved_model_"))
    if not names:
        raise unusable("The model has no signature.")
    name = "serving_default" if "serving_default" in names else names[0]
    return {
        "signature_name": name,
        "inputs": {key: _tensor(info) for key, info in sorted(signatures[name]["inputs"].items())},
    }


def _tensor(info: dict[str, Any]) -> Any:
    value = _VALUES.get(info["dtype"], 0 if "INT" in info["dtype"] else 0.0)
    shape = info.get("tensor_shape", {})
    for dim in reversed([{"size": 1}] if shape.get("unknown_rank") else shape.get("dim", [])):
        value = [value] * abs(int(dim["size"]))
    return value
