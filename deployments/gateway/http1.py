"""The REST port's connections, on llhttp. h2corn refuses HTTP/1.0, which is nginx's default."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from http.client import responses
from time import monotonic
from typing import Any, Protocol

import httptools
import msgspec

from serving.config.server import ServerConfig
from serving.errors import ServingError, invalid
from serving.protocol import framing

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

    def handle(self, request: Request) -> asyncio.Future[Any]:
        """Leads to one `respond`. Returns what to cancel if the client leaves first."""


class Connection(asyncio.Protocol):
    def __init__(self, port: "Port") -> None:
        self._port, self._app = port, port.app
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", dict[bytes, bytes]()
        self._request: Request | None = None  # Whose body is arriving.
        self._parts: list[bytes] = []
        self._head_bytes = self._body_bytes = self._unsent = 0
        self._waiting: deque[Request] = deque()  # The first is being answered.
        self.work: asyncio.Future[Any] | None = None
        self._refused = self._blocked = False
        self._active_at = monotonic()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._port.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._port.connections.discard(self)
        self._take_body()
        self._waiting.clear()
        self._parser = None  # type: ignore[assignment]
        if self.work:
            self.work.cancel()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._request or not self._head_bytes:  # A head gets no more time by trickling.
            self._active_at = monotonic()
        if not self._request:
            self._head_bytes += len(data)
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
            self, self._parser.get_method(), self._target, headers, self._active_at
        )
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._app.admit(self._request)
        if b"expect" in headers and not self._waiting:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        port = self._port
        self._parts.append(part)
        self._body_bytes += len(part)
        port.reading += len(part)
        if self._body_bytes > port.max_body:
            raise framing.too_large(port.max_body)
        if port.reading > port.max_reading:
            raise framing.too_many_uploads()

    def _take_body(self) -> bytes:
        self._port.reading -= self._body_bytes
        parts, self._parts, self._body_bytes = self._parts, [], 0
        return b"".join(parts)

    def on_message_complete(self) -> None:
        request = self._request
        if request and not self._parser.should_upgrade():
            self._request, self._headers = None, {}  # Trailers are dropped.
            request.body, request.started = self._take_body(), self._active_at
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
        self.work, self._active_at, transport = None, monotonic(), self.transport
        stays = request.keep_alive and not self._port.closing
        # An HTTP/1.0 client needs to be told either way.
        head = b"%b%bconnection: %b\r\ncontent-length: %d\r\n\r\n" % (
            _STATUS_LINES[status],
            headers,
            b"keep-alive" if stays else b"close",
            len(body),
        )
        if not transport.is_closing():
            transport.writelines((head,) if request.method == b"HEAD" else (head, body))
        self._waiting.popleft()
        if not stays:
            self._waiting.clear()
            if not request.error:
                transport.close()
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

    def expire(self, now: float, config: ServerConfig) -> None:
        """Close the connection if it is the client that keeps it waiting."""
        unsent, quiet = self.transport.get_write_buffer_size(), now - self._active_at
        if unsent != self._unsent:
            self._unsent, self._active_at = unsent, now
        elif self.work and not unsent:
            return
        elif unsent or self._request or self._head_bytes:
            if quiet > config.read_timeout_seconds:
                self.transport.abort()
        elif self._port.closing or quiet > (
            _LINGER_SECONDS if self._refused else config.idle_timeout_seconds
        ):
            self.transport.close()


class Port:
    def __init__(
        self, app: App, listening: socket.socket, config: ServerConfig, tls: ssl.SSLContext | None
    ) -> None:
        self.app, self._socket, self._config, self._tls = app, listening, config, tls
        self.connections: set[Connection] = set()
        self.max_body, self.reading, self.closing = config.max_request_bytes, 0, False
        self.max_reading = max(config.max_queued_bytes, 2 * self.max_body)
        self._stop: list[Callable[[], object]] = [listening.close]

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            lambda: Connection(self), sock=self._socket, ssl=self._tls, backlog=4096
        )
        self._stop = [server.close, asyncio.create_task(self._expire_forever()).cancel]

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._expire()

    def _expire(self) -> None:
        now = monotonic()
        for connection in list(self.connections):
            connection.expire(now, self._config)

    async def close(self) -> None:
        """Stop accepting, and let accepted calls finish."""
        self.closing, deadline = True, monotonic() + self._config.shutdown_timeout_seconds
        for stop in self._stop:
            stop()
        while self.connections and monotonic() < deadline:
            await asyncio.sleep(0.05)
            self._expire()
