"""A lane carries one message at a time to a replica. On the same node, it is a Unix socket."""

import asyncio
import socket
import struct
from typing import Any, Protocol

from serving.core import calls
from serving.core.calls import LARGE_BODY, Message, Reply

# A frame on a socket: two sizes, a msgpack value, then the body of the last call or reply if that
# is large. It is kept out of the msgpack value so that neither side copies it.
FRAME_HEAD = struct.Struct("<II")


class Owner(Protocol):
    def answered(self, lane: "Lane", replies: list[Reply]) -> None: ...

    def lost(self, lane: "Lane") -> None: ...


class Lane:
    def __init__(self, owner: Owner, replica: str) -> None:
        self.owner, self.replica = owner, replica
        self.sent_at = 0.0
        self.abandoned_at = 0.0  # When all the callers of its message were seen to have left.
        self.most_calls = 1  # In one message.
        self.waiting: dict[int, Any] = {}  # The owner's calls, by their index in the message.

    def send(self, message: Message) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class SocketLane(Lane, asyncio.Protocol):
    def __init__(self, owner: Owner, replica: str, path: str) -> None:
        """Raises OSError if nobody listens. A Unix socket connects at once."""
        super().__init__(owner, replica)
        self._transport: Any = None
        self._early: Message | None = None
        self._received = bytearray()
        self._closed = False
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        loop = asyncio.get_running_loop()
        self._opening = loop.create_task(loop.create_unix_connection(lambda: self, sock=connection))

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self._closed:
            transport.abort()
        elif self._early:
            self.send(self._early)
        self._early = None

    def send(self, message: Message) -> None:
        if self._transport is None:
            self._early = message
            return
        last = message.calls[-1]
        tail = last.body
        if len(tail) <= LARGE_BODY:
            head = calls.encode(message)
            self._transport.write(FRAME_HEAD.pack(len(head), 0) + head)
            return
        last.body = tail[:0]
        head, last.body = calls.encode(message), tail
        self._transport.writelines((FRAME_HEAD.pack(len(head), len(tail)), head, tail))

    def data_received(self, data: bytes) -> None:
        buffer: Any = data
        if self._received:
            self._received += data
            buffer = self._received
        view, at = memoryview(buffer), 0
        while len(view) - at >= FRAME_HEAD.size:
            size, tail = FRAME_HEAD.unpack_from(view, at)
            start = at + FRAME_HEAD.size
            if len(view) < start + size + tail:
                break
            replies, at = calls.decode_replies(view[start : start + size]), start + size + tail
            if tail:
                replies[-1].body = bytes(view[at - tail : at])
            self.owner.answered(self, replies)
        if buffer is not data or at < len(view):
            self._received = bytearray(view[at:]) if at or buffer is data else buffer

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closed:
            self.owner.lost(self)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.abort()
