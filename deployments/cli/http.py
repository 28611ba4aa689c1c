"""What the commands that talk to a running server share: its REST port, and tables."""

import json
import os
import ssl
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from deployments.environment import token_file
from serving.errors import Code, ServingError, invalid
from serving.logs import printable

_CODES = {400: Code.INVALID_ARGUMENT, 401: Code.UNAUTHENTICATED}


def token(args: Namespace) -> str:
    path, url = args.token_file, urlsplit(args.url)
    if path is None:
        given, path = os.environ.get("TENSERVE_TOKEN", ""), token_file(url.port or 0)
        if given or url.hostname not in ("127.0.0.1", "localhost", "::1") or not path.exists():
            return given
    lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def client_context(cert_file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_cert_chain(cert_file)
    except OSError as error:
        raise invalid(f"--cert_file must hold a PEM certificate and its key: {error}") from error
    return context


def send(args: Namespace, path: str, body: bytes | None = None, seconds: float = 60) -> Any:
    request = urllib.request.Request(args.url.rstrip("/") + path, body)
    if key := token(args):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    context = client_context(args.cert_file) if args.cert_file else None
    # A proxy from the environment would be shown the token.
    direct = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with direct.open(request, timeout=seconds) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        is_json = error.headers.get_content_type() == "application/json"
        message = json.load(error)["error"] if is_json else f"{args.url} answered {error.code}."
        if error.code == 401:
            state = "wrong" if key else "missing"
            message = f"The key is {state}. Give it by --token_file or TENSERVE_TOKEN."
        code = _CODES.get(error.code, Code.UNKNOWN)
        raise ServingError(code, " ".join(message.split())) from error
    except OSError as error:
        hint = "See --url."
        if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
            hint += " A port with TLS needs https://, and may need --cert_file."
        raise ServingError(
            Code.UNAVAILABLE, f"No server answers at {args.url}: {error}. {hint}"
        ) from error


def admin_path(args: Namespace) -> str:
    return f"/admin/models/{quote(args.model or '', safe='')}"


def model_path(args: Namespace) -> str:
    path = f"/v1/models/{quote(args.model, safe='')}"
    if args.version is not None:
        return f"{path}/versions/{args.version}"
    return f"{path}/labels/{quote(args.label, safe='')}" if getattr(args, "label", None) else path


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
