"""The REST port's connections, on llhttp."""

import asyncio
from collections import deque
from http.client import responses
from time import monotonic
from typing import Protocol

import httptools
import msgspec

from deployments.gateway import port
from serving.errors import ServingError, invalid
from serving.protocol.messages import LARGE_BODY

_MAX_HEAD_BYTES = 64 << 10
_STATUS_LINES = {
    code: f"HTTP/1.1 {code} {responses.get(code, 'Error')}\r\n".encode() for code in range(200, 600)
}
# How long a client may go on sending a request that has been refused.
_LINGER_SECONDS = 5.0


class Request(msgspec.Struct):
    connection: "Connection"
    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # By lower-case name.
    started: float = 0.0
    body: bytes = b""
    keep_alive: bool = False
    error: ServingError | None = None  # It was refused before its end.


class App(Protocol):
    def admit(self, request: Request) -> None:
        """May refuse a request by its head, before its body is read."""

    def handle(self, request: Request) -> port.Work:
        """Leads to one `respond`."""


class Connection(port.Connection):
    def __init__(self, owner: port.Port, app: App) -> None:
        super().__init__(owner)
        self._app = app
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", dict[bytes, bytes]()
        self._request: Request | None = None  # Whose body is arriving.
        self._parts: list[bytes] = []
        self._head_bytes = self._body_bytes = 0
        self._waiting: deque[Request] = deque()  # The first is being answered.
        self.work: port.Work | None = None
        self._refused = self._blocked = False

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._take_body()
        self._waiting.clear()
        self._parser = None  # type: ignore[assignment]
        if self.work:
            self.work.cancel()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._request or not self._head_bytes:  # A head gets no more time by trickling.
            self.active_at = monotonic()
        self._head_bytes += len(data)  # Until it proves to be body. Trailers count too.
        try:
            self._parser.feed_data(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                raise invalid("The request's headers are larger than 64 KiB.")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, ServingError) as error:
            cause = error.__context__ or error
            self._refuse(
                cause
                if isinstance(cause, ServingError)
                else invalid(f"This is not valid HTTP/1: {error}.")
            )

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with each POST, and the parser stops before such a body."""
        request, self._request = self._request, None
        if not request or request.headers.pop(b"upgrade", None) is None:
            return self._refuse(invalid("Tunnels are not served."))
        lines = [
            b"%b %b HTTP/1.1" % (request.method, request.target),
            *map(b": ".join, request.headers.items()),
        ]
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ServingError) -> None:
        request = self._request or Request(self, b"", self._target, self._headers, monotonic())
        self._refused, self._request, request.error = True, None, error
        self._take_body()
        self._enqueue(request)

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        self._request = Request(
            self, self._parser.get_method(), self._target, headers, self.active_at
        )
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._app.admit(self._request)
        if b"expect" in headers and not self._waiting:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._head_bytes, self._body_bytes = 0, self._body_bytes + len(part)
        self.port.reading += len(part)
        self.port.check_upload(self._body_bytes)

    def _take_body(self) -> bytes:
        self.port.reading -= self._body_bytes
        parts, self._parts, self._body_bytes = self._parts, [], 0
        return b"".join(parts)

    def on_message_complete(self) -> None:
        request = self._request
        if request and not self._parser.should_upgrade():
            self._request, self._headers, self._head_bytes = None, {}, 0  # Trailers are dropped.
            request.body, request.started = self._take_body(), self.active_at
            request.keep_alive = self._parser.should_keep_alive()
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._waiting.append(request)
        if len(self._waiting) > 1 or self._blocked:
            self.transport.pause_reading()
        else:
            self.work = self._app.handle(request)

    def respond(self, request: Request, status: int, headers: bytes, body: bytes) -> None:
        """`headers` are whole lines."""
        if not self._waiting:
            return  # The client left.
        request.keep_alive &= not self.port.closing
        # An HTTP/1.0 client needs to be told either way.
        head = b"%b%bconnection: %b\r\ncontent-length: %d\r\n\r\n" % (
            _STATUS_LINES[status],
            headers,
            b"keep-alive" if request.keep_alive else b"close",
            len(body),
        )
        body = b"" if request.method == b"HEAD" else body
        # One piece is quicker to write, which saves more than a small copy costs.
        pieces = (head, body) if len(body) > LARGE_BODY else (head + body,)
        self.port.write_soon(self.transport, pieces, self._written)

    def _written(self) -> None:
        if not self._waiting:
            return
        self.work, self.active_at, request = None, monotonic(), self._waiting.popleft()
        if not request.keep_alive:
            self._waiting.clear()
            if not request.error:
                self.transport.close()
            self._refused = True
        elif self._waiting:
            self._blocked, was_blocked = True, self._blocked  # Until the next one starts.
            if not was_blocked:
                asyncio.get_running_loop().call_soon(self.resume_writing)

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        if self._waiting and not self.work:
            self.work = self._app.handle(self._waiting[0])
        if len(self._waiting) <= 1 and not self.transport.is_closing():
            self.transport.resume_reading()

    def expire(self, now: float) -> None:
        config, unsent = self.port.config, self.transport.get_write_buffer_size()
        quiet = self.quiet_seconds(now, unsent)
        most_idle = _LINGER_SECONDS if self._refused else config.idle_timeout_seconds
        if self.work and not unsent:
            return
        if unsent or self._request or self._head_bytes:
            overdue = self._request and self.port.is_overdue(self._request.started, now)
            if overdue or quiet > config.read_timeout_seconds:
                self.transport.abort()
        elif self.port.closing or quiet > most_idle:
            self.transport.close()
