"""The Open Inference Protocol's URLs."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError, invalid
from serving.gateway.api.context import Context
from serving.gateway.auth import no_key
from serving.gateway.net.http1 import Request
from serving.protocol import json_document
from serving.protocol.codec import Codec
from serving.protocol.open_inference import infer, metadata, rest_infer

_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|infer|infer_stream))?/?")
_CODECS: dict[str, type[Codec]] = {
    "infer": rest_infer.RestInfer,
    "infer_stream": rest_infer.RestStreamInfer,
}


def is_own(path: bytes) -> bool:
    return path[:4] in (b"/v2", b"/v2/", b"/v2?")


def _model(target: bytes) -> tuple[ModelSpec, str] | None:
    found = _MODEL.fullmatch(target.partition(b"?")[0].decode(errors="replace"))
    return found and (infer.model_spec(unquote(found[1]), unquote(found[2] or "")), found[3] or "")


@lru_cache(256)
def inference(method: bytes, target: bytes) -> tuple[type[Codec], ModelSpec] | None:
    try:
        spec, action = _model(target) or (None, "")
    except ServingError:
        return None
    return (_CODECS[action], spec) if spec and action in _CODECS and method == b"POST" else None


def packed(request: Request, body: bytes) -> memoryview:
    """The body as the codecs take it."""
    given = request.headers.get(rest_infer.LENGTH_HEADER, b"%d" % len(body)).strip()
    if not (given.isdigit() and len(given) < 12 and int(given) <= len(body)):
        raise invalid("Inference-Header-Content-Length must be a length within the body.")
    return memoryview(rest_infer.pack(int(given), body))


async def describe(context: Context, request: Request) -> tuple[int, Any]:
    """The HTTP status and the document, for anything but an inference."""
    path, table = request.path.partition(b"?")[0].removesuffix(b"/"), context.plane.table
    reads = request.method in (b"GET", b"HEAD")
    if reads and path == b"/v2/health/live":
        return 200, {"live": True}
    if reads and path == b"/v2/health/ready":
        return 200 if context.is_ready() else 503, {"ready": context.is_ready()}
    if not request.authorized:
        raise no_key()
    if reads and path == b"/v2":
        return 200, metadata.server()
    if request.method == b"POST" and path == b"/v2/repository/index":
        return 200, metadata.index(
            table, bool(json_document.parse(request.body[:4096] or b"{}").get("ready"))
        )
    spec, action = _model(path) or (None, "")
    if reads and spec and action in ("ready", ""):
        table = await context.plane.cold.table_for(spec.name, not action)
    if reads and spec and action == "ready":
        ready = metadata.is_ready(table, spec)
        status = 200 if ready else 503 if spec.name in table.models else 404
        return status, {"name": spec.name, "ready": ready}
    if reads and spec and not action:
        return 200, metadata.model(table, spec)
    shown = f"{request.method.decode()} {path[:200].decode(errors='replace')}"
    raise ServingError(
        Code.NOT_FOUND,
        f"There is no {shown}. Use GET /v2/models/NAME or POST /v2/models/NAME/infer.",
    )
