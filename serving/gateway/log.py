"""A gateway's log lines, which wait here to be sent to the watcher."""

import logging
import re
import traceback
import uuid
from time import monotonic

from serving.core.calls import Reply
from serving.core.progress import Line
from serving.errors import Code, ServingError
from serving.gateway.net.exchange import Exchange

_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_MAX_HELD_LINES = 50_000


class Log:
    def __init__(self, access_log: bool) -> None:
        self.logs_access = access_log
        self.lines: list[Line] = []

    def say(self, level: int, text: str, **fields: object) -> None:
        if len(self.lines) < _MAX_HELD_LINES:
            self.lines.append(Line(level, text, fields))

    def as_serving_error(self, error: Exception) -> ServingError:
        """No reply holds a traceback, and no log a payload."""
        if isinstance(error, ServingError):
            return error
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.say(logging.ERROR, f"{type(error).__name__} at {place.filename}:{place.lineno}")
        return ServingError(Code.INTERNAL, "The gateway failed. Its log says where.")

    def access(self, exchange: Exchange, status: str, reply: Reply | None = None) -> bytes:
        """Write the access line. Returns the request's id, which is safe to put in a header."""
        request_id = exchange.headers.get(b"x-request-id", b"").strip()
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex.encode()
        if self.logs_access:
            peer = exchange.connection.transport.get_extra_info("peername")
            fields = {
                "method": exchange.method.decode(),
                "path": exchange.path.partition(b"?")[0][:500].decode(errors="replace"),
                "status": status,
                "ms": round((monotonic() - exchange.started) * 1e3, 2),
                "request_id": request_id.decode(),
                "client": peer[0] if peer else "",
            }
            more: dict[str, object] = {"code": reply.code.name} if reply and reply.code else {}
            if reply and reply.version is not None:
                more["version"], more["batch_rows"] = reply.version, reply.batch_rows or reply.rows
                more["queue_ms"] = round(reply.queue_seconds * 1e3, 2)
                more["run_ms"] = round(reply.run_seconds * 1e3, 2)
            text = "{method} {path} {status} {ms} ms id={request_id}".format(**fields)
            text, fields = text + "".join(f" {k}={v}" for k, v in more.items()), fields | more
            self.say(logging.INFO, text, **fields)
        return request_id
