"""The REST port's connections, on llhttp."""

import asyncio
import re
from collections import deque
from http.client import responses
from time import monotonic
from typing import Protocol

import httptools

from serving.core.calls import LARGE_BODY
from serving.errors import ServingError, invalid
from serving.gateway.net import clients
from serving.gateway.net.exchange import ADMIT, ANSWER, DATA, END, ERROR, FAIL, Exchange, Headers

_MAX_HEAD_BYTES = 64 << 10
_STATUS_LINES = {
    code: f"HTTP/1.1 {code} {responses.get(code, 'Error')}\r\n".encode() for code in range(200, 600)
}
_WHOLE_URL = re.compile(rb"https?://([^/?]*)(.*)", re.IGNORECASE | re.DOTALL)
# How long a client may go on sending a request that has been refused.
_LINGER_SECONDS = 5.0


class Request(Exchange):
    body: bytes = b""
    keep_alive: bool = False
    chunks: bool = True  # Its client can read a reply in chunks.
    error: ServingError | None = None  # Why its state is ERROR.


class App(Protocol):
    """`handle` and `refuse` each lead to one `respond`."""

    def admit(self, request: Request) -> None:
        """May refuse a request by its head, before its body is read."""

    def handle(self, request: Request) -> None: ...

    def refuse(self, request: Request, error: ServingError) -> None: ...


class Connection(clients.Connection):
    def __init__(self, owner: clients.Clients, app: App) -> None:
        super().__init__(owner)
        self._app, self._limit = app, owner.listener.max_request_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", Headers()
        self._request: Request | None = None  # Whose body is arriving.
        self._head_bytes = 0
        self._waiting: deque[Request] = deque()
        self._current: Request | None = None  # The first of them, once the app has it.
        self._refused = self._blocked = self._responding = False
        self._sent_ahead = 0  # Bytes of the next status line.

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self._request:
            self._request.take_body()
        current, self._current = self._current, None
        self._waiting.clear()
        self._parser = None  # type: ignore[assignment]
        if current and current.work:
            current.work.cancel()

    def is_busy(self) -> bool:
        return bool(self._waiting)

    def probe(self) -> None:
        if not self._responding:
            self._sent_ahead = 1
            self.transport.write(b"H")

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
            known = isinstance(cause, ServingError)
            self._refuse(cause if known else invalid(f"This is not valid HTTP/1: {error}."))  # type: ignore[arg-type]

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with each POST, and the parser stops before such a body."""
        request, self._request = self._request, None
        if not request or request.headers.pop(b"upgrade", None) is None:
            return self._refuse(invalid("Tunnels are not served."))
        lines = [b"%b %b HTTP/1.1" % (request.method, request.path)]
        lines += map(b": ".join, request.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ServingError) -> None:
        request = self._request or Request(self, b"", self._target, self._headers, monotonic())
        self._refused, self._request, request.error = True, None, error
        request.move(FAIL)
        request.take_body()
        self._enqueue(request)

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers, path = self._headers, self._target
        if path[0] != 47 and (url := _WHOLE_URL.fullmatch(path)):  # Not "/".
            headers[b"host"], path = url[1], url[2] or b"/"
        self._request = request = Request(
            self, self._parser.get_method(), path, headers, self.active_at
        )
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._app.admit(request)
        request.move(ADMIT)
        if b"expect" in headers and not self._waiting and self._parser.get_http_version() != "1.0":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if (request := self._request) and request.move(DATA):
            request.receive(part, self._limit)

    def on_message_complete(self) -> None:
        request = self._request
        if request and not self._parser.should_upgrade() and request.move(END):
            self._request, self._headers, self._head_bytes = None, {}, 0  # Trailers are dropped.
            request.body, request.started = request.take_body(), self.active_at
            request.keep_alive = self._parser.should_keep_alive()
            request.chunks = self._parser.get_http_version() != "1.0"
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._waiting.append(request)
        if len(self._waiting) > 1 or self._blocked:
            self.transport.pause_reading()
        else:
            self._begin(request)

    def _begin(self, request: Request) -> None:
        self._current = request
        if request.state is ERROR:
            self._app.refuse(request, request.error or invalid("The request is out of order."))
        else:
            self._app.handle(request)

    def respond(self, request: Request, status: int, headers: bytes, body: bytes) -> None:
        """`headers` are whole lines."""
        if request is not self._current or self._responding:
            return  # The client left.
        request.move(ANSWER)
        request.keep_alive &= not (self.clients.closing or self.unwanted)
        # An HTTP/1.0 client needs to be told either way.
        head = b"%b%bdate: %b\r\nconnection: %b\r\ncontent-length: %d\r\n\r\n" % (
            _STATUS_LINES[status],
            headers,
            self.clients.date,
            b"keep-alive" if request.keep_alive else b"close",
            len(body),
        )
        if self._sent_ahead:
            head, self._sent_ahead = head[self._sent_ahead :], 0
        body, self._responding = b"" if request.method == b"HEAD" else body, True
        # One piece is quicker to write, which saves more than a small copy costs.
        pieces = (head, body) if len(body) > LARGE_BODY else (head + body,)
        self.clients.write_soon(self, pieces, self._written)

    def send_part(self, request: Request, headers: bytes, data: bytes) -> None:
        """Part of a reply with the status 200. The headers go only with the first."""
        if request is not self._current or self.transport.is_closing():
            return
        if not self._responding:
            request.move(ANSWER)
            request.keep_alive &= request.chunks and not self.clients.closing
            framing = (
                b"transfer-encoding: chunked\r\n" * request.chunks
                + b"connection: close\r\n" * (not request.keep_alive)
            )
            head = b"%b%b%bdate: %b\r\n\r\n" % (
                _STATUS_LINES[200],
                headers,
                framing,
                self.clients.date,
            )
            self.transport.write(head[self._sent_ahead :])
            self._sent_ahead, self._responding = 0, True
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if request.chunks else data)
        if self.transport.get_write_buffer_size():
            self.clients.note_unsent(self)

    def end_parts(self, request: Request, headers: bytes) -> None:
        self.send_part(request, headers, b"")
        if request is self._current:
            self._written()

    def _written(self) -> None:
        if not (request := self._current):
            return
        self._waiting.popleft()
        request.work = self._current = None
        self._responding, self.active_at = False, monotonic()
        if not request.keep_alive or (self.half_closed and not self._waiting):
            self._waiting.clear()
            if not request.error or self.half_closed:
                self.transport.close()
            self._refused = True
        elif self._waiting:
            self._blocked, was_blocked = True, self._blocked  # Until the next one starts.
            if not was_blocked:
                asyncio.get_running_loop().call_soon(self._next)

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._next()

    def _next(self) -> None:
        self._blocked = False
        if self._waiting and not self._current:
            self._begin(self._waiting[0])
        if len(self._waiting) <= 1 and not (self.half_closed or self.transport.is_closing()):
            self.transport.resume_reading()

    def expire(self, now: float) -> None:
        listener, quiet = self.clients.listener, now - self.active_at
        most_idle = _LINGER_SECONDS if self._refused else listener.idle_timeout_seconds
        if self._current and not self.unsent:
            return
        if self.unsent or self._request or self._head_bytes:
            overdue = self._request and self.clients.is_overdue(self._request.started, now)
            if overdue or quiet > listener.read_timeout_seconds:
                self.transport.abort()
        elif self.clients.closing or quiet > most_idle:
            self.transport.close()
