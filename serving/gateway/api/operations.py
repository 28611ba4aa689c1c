"""The REST port outside /v1/: probes, metrics, the admin API and the page."""

import re
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, unquote

import orjson

from serving.core.routes import ModelSpec
from serving.errors import Code, ServingError, invalid, unusable
from serving.gateway.api import profile
from serving.gateway.api.context import Context
from serving.gateway.auth import no_key
from serving.gateway.net.http1 import Request
from serving.protocol import json_document
from serving.protocol.tfs import codecs

Response = tuple[int, bytes, bytes]  # The status, lines of headers, and the body.
_ADMIN = re.compile(
    r"/admin/models(?:/([^/]+)(?:/(history|warmup|profile|label|split|promote|rollback))?)?/?"
)
_CODECS = {each.operation.lower(): each for each in codecs.REST}
_PAGES = {
    "/ui": ("index.html", b"text/html; charset=utf-8"),
    "/ui/page.js": ("page.js", b"text/javascript"),
    "/ui/page.css": ("page.css", b"text/css"),
}


def _text(code: int, text: bytes, kind: bytes = b"text/plain; charset=utf-8") -> Response:
    return code, b"content-type: %b\r\nx-content-type-options: nosniff\r\n" % kind, text


def _json(document: Any) -> Response:
    return _text(200, orjson.dumps(document), b"application/json")


async def answer(context: Context, request: Request) -> Response:
    path = request.path.partition(b"?")[0].decode(errors="replace")
    if path == "/healthz":
        return _text(200, b"ok\n")
    if path == "/readyz":
        return _text(200, b"ready\n") if context.is_ready() else _text(503, b"not ready\n")
    if path == "/":
        return 302, b"location: ui\r\n", b""
    if context.listener.metrics_path and path in (context.listener.metrics_path, "/metrics"):
        return _text(200, await _metrics(context), b"text/plain; version=0.0.4; charset=utf-8")
    page, admin = _PAGES.get(path.removesuffix("/")), _ADMIN.fullmatch(path)
    if (page or admin) and not request.authorized:
        raise no_key()
    if page:
        code, extra, body = _text(200, (files(__package__) / "ui" / page[0]).read_bytes(), page[1])
        policy = b"content-security-policy: default-src 'self'; img-src data:\r\n"
        return code, extra + policy, body
    query = dict(parse_qsl(request.path.partition(b"?")[2].decode(errors="replace")))
    match request.method.decode(), admin and admin.groups():
        case "GET", (None, None):
            paging = query.get("filter", ""), _number(query, "offset") or 0, _number(query, "limit")
            return _json(await context.ask_watcher("describe", None, *paging))
        case "GET", (str(name), None | "history" as action):
            return _json(await context.ask_watcher(action or "describe", unquote(name)))
        case "GET", (str(name), "warmup"):
            _check_admin(context, request)
            return _json(
                await context.ask_watcher("warmup", unquote(name), _number(query, "version"))
            )
        case "POST", (str(name), "profile") if codec := _CODECS.get(query.get("verb", "predict")):
            _check_admin(context, request)
            spec = ModelSpec(unquote(name), _number(query, "version"))
            return _json(await profile.measure(context.plane, codec, spec, request.body))
        case "POST", (str(name), "label" | "split" | "promote" | "rollback" as action):
            _check_admin(context, request)
            decision = json_document.parse(request.body or b"{}") | {"action": action}
            # A promotion or a rollback is answered when it is done, which may take a load.
            return _json(await context.ask_watcher("decide", unquote(name), decision, seconds=3600))
    return _text(404, b"<html><body><h1>404 Not Found</h1></body></html>\n", b"text/html")


def _number(query: dict[str, str], name: str) -> int | None:
    if name in query and not (
        query[name].isascii() and query[name].isdecimal() and len(query[name]) < 19
    ):
        raise invalid(f"{name} must be a whole number.")
    return int(query[name]) if name in query else None


def _check_admin(context: Context, request: Request) -> None:
    if not context.guard.has_admin_token:
        raise unusable("Admin writes are off. Start the server with --admin_token_file.")
    if not context.guard.is_admin(request.headers):
        raise ServingError(
            Code.PERMISSION_DENIED, "Send the admin token (--admin_token_file) as a bearer token."
        )


async def _metrics(context: Context) -> bytes:
    of_watcher = b""
    if context.has_watcher_metrics:
        with suppress(ServingError):
            of_watcher = await context.ask_watcher("metrics", seconds=2)
    return context.plane.render_metrics(await context.siblings.series()) + of_watcher
