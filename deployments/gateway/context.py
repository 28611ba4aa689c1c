"""What the REST and gRPC edges share: the router, keys, and the log."""

import base64
import hmac
import logging
import re
import traceback
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from deployments.gateway.router import Router
from serving.config.settings import Listener
from serving.errors import Code, ServingError

Headers = dict[bytes, bytes]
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


@dataclass
class Context:
    """A gateway's state."""

    listener: Listener
    router: Router
    ask_watcher: Callable[..., Awaitable[Any]]  # A method's name, then its arguments.
    on_head: bool = True
    stopping: bool = False
    lines: list[tuple[int, str, dict[str, object]]] = field(default_factory=list)

    def is_ready(self) -> bool:
        return self.router.table.ready and not self.stopping

    def check_key(self, headers: Headers) -> None:
        keys = self.listener.api_keys
        if keys and not has_key(headers, (*keys, self.listener.admin_token)):
            text = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ServingError(Code.UNAUTHENTICATED, text)

    def as_serving_error(self, error: Exception) -> ServingError:
        """No reply holds a traceback, and no log a payload."""
        if isinstance(error, ServingError):
            return error
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.log(logging.ERROR, f"{type(error).__name__} at {place.filename}:{place.lineno}")
        return ServingError(Code.INTERNAL, "The gateway failed. Its log says where.")

    def log(self, level: int, text: str, **fields: object) -> None:
        if len(self.lines) < _MAX_HELD_LINES:
            self.lines.append((level, text, fields))

    def finish(
        self, method: bytes, path: bytes, status: str, headers: Headers, client: Any, started: float
    ) -> bytes:
        """Write the access log. Returns the request's id, which is safe to put in a header."""
        request_id = headers.get(b"x-request-id", b"").strip()
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex.encode()
        if self.listener.config.access_log:
            fields = {
                "method": method.decode(),
                "path": path[:500].decode(errors="replace"),
                "status": status,
                "ms": round((monotonic() - started) * 1e3, 2),
                "request_id": request_id.decode(),
                "client": client[0] if client else "",
            }
            self.log(
                logging.INFO,
                "{method} {path} {status} {ms} ms id={request_id}".format(**fields),
                **fields,
            )
        return request_id
