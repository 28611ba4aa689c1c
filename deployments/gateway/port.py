"""A listening socket and its connections, for either protocol."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from serving.config.server import ServerConfig
from serving.errors import ServingError
from serving.protocol import framing
from serving.protocol.messages import LARGE_BODY

_TIMEOUTS_FOR_A_BODY = 10


class Work(Protocol):
    """What is being done for a call, and ends if its client leaves."""

    def cancel(self) -> object: ...


class Connection(asyncio.Protocol):
    def __init__(self, port: "Port") -> None:
        self.port = port
        self.active_at = monotonic()  # When the client last did its part.
        self._unsent = 0

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.port.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.port.connections.discard(self)

    def quiet_seconds(self, now: float, unsent: int) -> float:
        """A client that is reading a reply is not quiet."""
        if unsent != self._unsent:
            self._unsent, self.active_at = unsent, now
        return now - self.active_at

    def expire(self, now: float) -> None:
        """Close the connection if it is the client that keeps it waiting."""
        raise NotImplementedError


class Port:
    def __init__(self, listening: socket.socket, config: ServerConfig, max_body: int) -> None:
        self.config, self.max_body = config, max_body
        self.connections: set[Connection] = set()
        self.closing = False
        self.reading = 0  # Bytes of bodies that have not all arrived, or wait to be unpacked.
        self._max_reading = max(config.max_queued_bytes, 2 * max_body)
        self._socket = listening
        self._outbox: list[tuple[Any, tuple[bytes, ...], Callable[[], None]]] = []
        self._stop: list[Callable[[], object]] = [listening.close]

    def check_upload(self, size: int) -> None:
        """`size` is that of one body so far."""
        if size > self.max_body:
            raise framing.too_large(self.max_body)
        if self.reading > self._max_reading:
            raise framing.too_many_uploads()

    def is_overdue(self, began: float, now: float) -> bool:
        """A body that trickles in holds its share of `reading` all that time."""
        return now - began > _TIMEOUTS_FOR_A_BODY * self.config.read_timeout_seconds

    def write_soon(self, transport: Any, data: tuple[bytes, ...], then: Callable[[], None]) -> None:
        """In a row with the other replies of this turn: each write may give a client the core."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._write)
        self._outbox.append((transport, data, then))

    def _write(self) -> None:
        outbox, self._outbox = self._outbox, []
        for transport, data, _ in outbox:
            if not transport.is_closing():
                transport.writelines(data)
        for _, _, then in outbox:
            then()

    async def unpack(self, body: bytes | memoryview, encoding: bytes, limit: int) -> bytes:
        """A small one does not wait behind the large."""
        with suppress(ServingError):
            if len(body) < LARGE_BODY:
                return framing.decompress(body, encoding, min(limit, LARGE_BODY))
        self.reading += len(body)
        try:
            self.check_upload(0)
            return await asyncio.to_thread(framing.decompress, body, encoding, limit)
        finally:
            self.reading -= len(body)

    async def open(self, connect: Callable[[], Connection], tls: ssl.SSLContext | None) -> None:
        # After this timeout a closing TLS connection is cut, even while its reply is moving.
        options: dict[str, Any] = {"ssl": tls, "ssl_shutdown_timeout": 3600} if tls else {}
        server = await asyncio.get_running_loop().create_server(
            connect, sock=self._socket, backlog=4096, **options
        )
        self._stop = [server.close, asyncio.create_task(self._expire_forever()).cancel]

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._expire()

    def _expire(self) -> None:
        now = monotonic()
        for connection in list(self.connections):
            connection.expire(now)

    async def close(self) -> None:
        """Stop accepting, and let accepted calls finish."""
        self.closing, deadline = True, monotonic() + self.config.shutdown_timeout_seconds
        for stop in self._stop:
            stop()
        while self.connections and monotonic() < deadline:
            await asyncio.sleep(0.05)
            self._expire()
