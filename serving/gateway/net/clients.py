"""A gateway's connections, and the limits that they share: descriptors, uploads and replies."""

import asyncio
import heapq
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from time import monotonic
from typing import Any

from serving.config.settings import Listener
from serving.core.calls import LARGE_BODY
from serving.errors import ServingError
from serving.protocol import framing

_TIMEOUTS_FOR_A_BODY = 10
_UNSENT_BYTES = 16 << 20  # For one connection.
_WATCH_SECONDS = 0.02
_STALLED_SECONDS = 1.0
_EVICTED_AT_ONCE = 32


class Connection(asyncio.Protocol):
    def __init__(self, clients: "Clients") -> None:
        self.clients = clients
        self.active_at = monotonic()  # When the client last did its part.
        self.unsent = 0  # Bytes of replies that it has not read, when last counted.
        self.congested = clients.is_full  # No further call of its is run meanwhile.
        self.half_closed = False
        self.unwanted = False  # Its client is told to connect again, when it next can.

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.clients.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.clients.forget(self)

    def eof_received(self) -> bool:
        """A client that has only shut its sending side still gets its replies.

        One that has left looks the same, until something is sent to it.
        """
        if not self.is_busy() or self.transport.get_extra_info("sslcontext"):
            return False
        self.half_closed = True
        self.probe()
        asyncio.get_running_loop().call_later(0.002, self.check_peer)
        return True

    def check_peer(self) -> None:
        if self.half_closed and not self.transport.is_closing():
            own = self.transport.get_extra_info("socket")
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.transport.abort()
            elif not self.is_busy():
                self.transport.close()

    def count_unsent(self) -> int:
        return int(self.transport.get_write_buffer_size())

    def is_busy(self) -> bool:
        """Whether it is owed a reply."""
        raise NotImplementedError

    def probe(self) -> None:
        """Send something that changes no reply."""
        raise NotImplementedError

    def expire(self, now: float) -> None:
        """Close the connection if it is the client that keeps it waiting."""
        raise NotImplementedError


class Clients:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.connections: set[Connection] = set()
        self.handshakes: dict[asyncio.Task[Any], tuple[socket.socket, float]] = {}
        self.closing = self.has_siblings = False
        self.uploading = 0  # Bytes of bodies that have not all arrived, or wait to be unpacked.
        self.max_uploading = max(listener.max_queued_bytes, 2 * listener.max_request_bytes)
        self.is_full = False  # Of replies that have not been read.
        self.date = formatdate(usegmt=True).encode()
        self._behind: set[Connection] = set()
        self._unsent, self._max_unsent = 0, listener.max_queued_bytes
        self._max_unsent_each = min(_UNSENT_BYTES, self._max_unsent // 4)
        self._watching = False
        self._outbox: list[tuple[Connection, tuple[bytes, ...], Callable[[], None]]] = []
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The rest is for lanes, Ray and logs.
        self.descriptor_ceiling = limit - min(limit // 4, 4096)

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._behind.discard(connection)
        self._unsent -= connection.unsent
        connection.unsent, connection.congested = 0, False

    def shed(self) -> None:
        """Have a third of the active clients connect again, so that other gateways get some."""
        active = [each for each in self.connections if each.active_at > monotonic() - 1]
        for each in active[1::3]:
            each.unwanted = True

    def make_room(self) -> bool:
        """Close the connections that have been of no use for longest. False if all are in use."""
        spare: dict[Callable[[], object], float] = {
            partial(_hang_up, each): at for each, at in self.handshakes.values()
        }
        for each in self.connections:
            if not (each.is_busy() or each.unsent):
                spare[each.transport.abort] = each.active_at
        for close in heapq.nsmallest(_EVICTED_AT_ONCE, spare, key=spare.__getitem__):
            close()
        return bool(spare)

    def reserve_upload(self, size: int) -> None:
        """It counts even if this raises."""
        self.uploading += size
        if self.uploading > self.max_uploading:
            raise framing.too_many_uploads()

    def is_overdue(self, began: float, now: float) -> bool:
        """A body that trickles in holds its share of the uploads all that time."""
        return now - began > _TIMEOUTS_FOR_A_BODY * self.listener.read_timeout_seconds

    async def unpack(self, body: bytes | memoryview, encoding: bytes, limit: int) -> bytes:
        """A small one does not wait behind the large."""
        with suppress(ServingError):
            if len(body) < LARGE_BODY:
                return framing.decompress(body, encoding, min(limit, LARGE_BODY))
        try:
            self.reserve_upload(len(body))
            return await asyncio.to_thread(framing.decompress, body, encoding, limit)
        finally:
            self.uploading -= len(body)

    def write_soon(
        self, connection: Connection, data: tuple[bytes, ...], then: Callable[[], None]
    ) -> None:
        """In a row with the other replies of this turn: each write may give a client the core."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._write)
        self._outbox.append((connection, data, then))

    def _write(self) -> None:
        outbox, self._outbox = self._outbox, []
        for connection, data, _ in outbox:
            if not (transport := connection.transport).is_closing():
                transport.writelines(data)
                if transport.get_write_buffer_size():
                    self.note_unsent(connection)
        for _, _, then in outbox:
            then()

    def note_unsent(self, connection: Connection) -> None:
        """After a write that did not all leave."""
        if connection not in self.connections:
            return
        unsent = connection.count_unsent()
        if unsent != connection.unsent:
            connection.active_at = monotonic()
        self._unsent, connection.unsent = self._unsent + unsent - connection.unsent, unsent
        (self._behind.add if unsent else self._behind.discard)(connection)
        self._check_total()
        connection.congested = self.is_full or unsent > self._max_unsent_each
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch_unsent)

    def _check_total(self) -> None:
        if self.is_full != (full := self._unsent > self._max_unsent):
            self.is_full = full
            for each in self.connections:
                each.congested = full or each.unsent > self._max_unsent_each

    def _watch_unsent(self) -> None:
        """While the replies of all are over the limit, those who read nothing lose theirs."""
        self._watching, now = False, monotonic()
        for connection in list(self._behind):
            self.note_unsent(connection)
            if self.is_full and connection.unsent and now - connection.active_at > _STALLED_SECONDS:
                connection.transport.abort()
        self._check_total()

    def expire(self) -> None:
        now, self.date = monotonic(), formatdate(usegmt=True).encode()
        for connection in list(self.connections):
            try:
                connection.check_peer()
                connection.expire(now)
            except Exception as error:  # The others must still be looked after.
                context = {"message": "A connection was dropped.", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)
                connection.transport.abort()
                self.forget(connection)

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self.expire()

    async def finish(self) -> None:
        """Let accepted calls finish."""
        self.closing, deadline = True, monotonic() + self.listener.shutdown_timeout_seconds
        while (self.connections or self.handshakes) and monotonic() < deadline:
            await asyncio.sleep(0.05)
            self.expire()


def _hang_up(accepted: socket.socket) -> None:
    with suppress(OSError):
        accepted.shutdown(socket.SHUT_RDWR)
