"""What the REST and gRPC edges share: one request's headers and body, keys, and the access log."""

import base64
import hmac
import logging
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from time import monotonic
from typing import Any

from deployments.gateway.dispatcher import Receive
from deployments.gateway.router import Router
from serving.config.settings import Listener
from serving.errors import Code, ServingError
from serving.protocol import framing

Scope = MutableMapping[str, Any]
Send = Callable[[Any], Awaitable[None]]
Headers = dict[bytes, bytes]
# In place of a first event: no body is read before its sender's key has been checked.
UNREAD: dict[str, Any] = {"type": "http.request", "more_body": True}
_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_MAX_HELD_LINES = 50_000


def has_key(headers: Headers, keys: Iterable[str]) -> bool:
    """As a bearer token, or as the password that a browser asks for."""
    kind, _, given = headers.get(b"authorization", b"").partition(b" ")
    if kind.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    elif kind.lower() != b"bearer":
        return False
    return any(key and hmac.compare_digest(given.strip(), key.encode()) for key in keys)


def with_version(headers: list[tuple[bytes, bytes]]) -> Callable[[Any], list[tuple[bytes, bytes]]]:
    return lru_cache(1024)(lambda version: [*headers, (b"x-model-version", b"%d" % version)])


@dataclass
class Context:
    """A gateway's state."""

    listener: Listener
    router: Router
    ask_watcher: Callable[..., Awaitable[Any]]  # A method's name, then its arguments.
    on_head: bool = True
    stopping: bool = False
    lines: list[tuple[int, str, dict[str, object]]] = field(default_factory=list)
    _reading: int = 0

    def is_ready(self) -> bool:
        return self.router.table.ready and not self.stopping

    def check_key(self, headers: Headers) -> None:
        keys = self.listener.api_keys
        if keys and not has_key(headers, (*keys, self.listener.admin_token)):
            raise ServingError(Code.UNAUTHENTICATED, "Send a key, as `Authorization: Bearer KEY`.")

    async def read_body(self, first: dict[str, Any], receive: Receive, limit: int) -> bytes:
        """The whole of a body whose first part is `first`."""
        parts, size, event = [], 0, first
        try:
            while True:
                if event["type"] == "http.disconnect":
                    raise ServingError(Code.CANCELLED, "The client left.")
                part = event.get("body", b"")
                size, self._reading = size + len(part), self._reading + len(part)
                if size > limit:
                    raise framing.too_large(limit)
                if self._reading > max(self.listener.config.max_queued_bytes, 2 * limit):
                    raise ServingError(
                        Code.UNAVAILABLE, "Too many uploads at once (--max_queued_bytes)."
                    )
                if part:
                    parts.append(part)
                if not event.get("more_body"):
                    return b"".join(parts)
                event = await receive()
        finally:
            self._reading -= size

    def log(self, level: int, text: str, **fields: object) -> None:
        if len(self.lines) < _MAX_HELD_LINES:
            self.lines.append((level, text, fields))

    def finish(
        self, scope: Scope, headers: Headers, status: str, started: float
    ) -> list[tuple[bytes, bytes]]:
        """Write the access log. Returns the header that echoes the request's id."""
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex.encode()
        if self.listener.config.access_log:
            path = scope["raw_path"][:500].decode(errors="replace")
            took = round((monotonic() - started) * 1e3, 2)
            text = f"{scope['method']} {path} {status} {took} ms id={request_id.decode()}"
            client = (scope.get("client") or ("",))[0]
            self.log(
                logging.INFO,
                text,
                path=path,
                status=status,
                ms=took,
                request_id=request_id.decode(),
                client=client,
            )
        return [(b"x-request-id", request_id)]
