"""The REST port outside /v1/: probes, metrics, the admin API and the page."""

import re
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import unquote

import orjson

from deployments.gateway.context import Context, Headers, has_key
from deployments.gateway.http1 import Request
from serving.errors import Code, ServingError, unusable
from serving.lifecycle.decisions import Decision
from serving.protocol import json_document

Response = tuple[int, bytes, bytes]  # The status, lines of headers, and the body.
_ADMIN = re.compile(r"/admin/models(?:/([^/]+)(?:/(history|label|split|promote|rollback))?)?/?")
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
    path, headers = request.target.partition(b"?")[0].decode(errors="replace"), request.headers
    if path == "/healthz":
        return _text(200, b"ok\n")
    if path == "/readyz":
        return _text(200, b"ready\n") if context.is_ready() else _text(503, b"not ready\n")
    if path == context.listener.metrics_path:
        return _text(200, await _metrics(context), b"text/plain; version=0.0.4; charset=utf-8")
    if page := _PAGES.get(path.removesuffix("/")):
        context.check_key(headers)
        code, extra, body = _text(
            200, (files("deployments.gateway") / "ui" / page[0]).read_bytes(), page[1]
        )
        return (
            code,
            extra + b"content-security-policy: default-src 'self'; img-src data:\r\n",
            body,
        )
    match request.method.decode(), (found := _ADMIN.fullmatch(path)) and found.groups():
        case "GET", (name, None | "history" as action):
            context.check_key(headers)
            question = "history" if action else "describe"
            return _json(await context.ask_watcher(question, name and unquote(name)))
        case "POST", (str(name), "label" | "split" | "promote" | "rollback" as action):
            _check_admin(context, headers)
            decision = Decision.read(
                json_document.parse(request.body or b"{}") | {"action": action}
            )
            return _json(await context.ask_watcher("decide", unquote(name), decision))
    return _text(404, b"<html><body><h1>404 Not Found</h1></body></html>\n", b"text/html")


def _check_admin(context: Context, headers: Headers) -> None:
    if not context.listener.admin_token:
        raise unusable("Admin writes are off. Start the server with --admin_token_file.")
    # A browser sends a Basic password by itself, even when another site makes the request.
    bearer = headers.get(b"authorization", b"").lower().startswith(b"bearer ")
    if not bearer or not has_key(headers, [context.listener.admin_token]):
        raise ServingError(
            Code.PERMISSION_DENIED, "Send the admin token (--admin_token_file) as a bearer token."
        )


async def _metrics(context: Context) -> bytes:
    router, of_watcher = context.router, b""
    if context.on_head:  # So that they appear once, however many gateways are scraped.
        with suppress(ServingError):
            of_watcher = await context.ask_watcher("metrics", seconds=2)
    router.collect()
    return (
        router.metrics.render(router.table, router.dispatchers, router.request_log.dropped)
        + of_watcher
    )
