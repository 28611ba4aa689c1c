"""What the protocol says of a server and its models, for either form of it."""

from importlib.metadata import version
from typing import Any

from serving.core.routes import ModelSpec, Table
from serving.core.tensors import DEFAULT_SIGNATURE
from serving.errors import ServingError
from serving.protocol import protos
from serving.protocol.open_inference.tensors import DATATYPES
from serving.protocol.signature import read_spec

_STATES = {"AVAILABLE": "READY", "LOADING": "LOADING", "UNLOADING": "UNLOADING"}


def server() -> dict[str, Any]:
    return {
        "name": "tenserve",
        "version": version("tenserve"),
        "extensions": ["binary_tensor_data"],
    }


def is_ready(table: Table, spec: ModelSpec) -> bool:
    try:
        return bool(table.resolve_steadily(spec))
    except ServingError:
        return False


def model(table: Table, spec: ModelSpec) -> dict[str, Any]:
    """The tensors are those of the default signature, or else of the first."""
    route, routes = table.resolve_steadily(spec), table.models[spec.name]
    signatures = protos.SignatureDefMap.FromString(route.signature_defs).signature_def
    names = sorted(name for name in signatures if not name.startswith("__saved_model_"))
    signature = signatures[DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in names else names[0]]
    return {
        "name": spec.name,
        "versions": [str(each) for each in sorted(routes.versions)],
        "platform": routes.platform,
        "inputs": _tensors(signature.inputs),
        "outputs": _tensors(signature.outputs),
    }


def _tensors(infos: Any) -> list[dict[str, Any]]:
    specs = {name: read_spec(infos[name]) for name in sorted(infos)}
    return [
        {
            "name": name,
            "datatype": DATATYPES.get(spec.dtype, "INVALID"),
            "shape": [-1] if spec.shape is None else list(spec.shape),
        }
        for name, spec in specs.items()
    ]


def index(table: Table, only_ready: bool) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, routes in table.models.items():
        rows += [{"name": name}] * (not routes.statuses and not routes.internal)
        for each in () if routes.internal else routes.statuses:
            state = _STATES.get(each.state, "UNAVAILABLE")
            rows.append(
                {"name": name, "version": str(each.version), "state": state, "reason": each.message}
            )
    unloaded = sorted(table.on_demand - table.models.keys())
    rows += [{"name": name, "state": "READY", "reason": "It loads on demand."} for name in unloaded]
    return [row for row in rows if not only_ready or row.get("state") == "READY"]
