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
        self._wanted, self._held, self._tail = FRAME_HEAD.size, 0, -1
        self._pieces: list[memoryview] = []
        self._replies: list[Reply] = []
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
        view = memoryview(data)
        whole = FRAME_HEAD.pack(max(len(data) - FRAME_HEAD.size, 1), 0)
        if (
            self._tail < 0
            and not self._held
            and len(data) > FRAME_HEAD.size
            and data.startswith(whole)
        ):  # As most are.
            return self.owner.answered(self, calls.decode_replies(view[FRAME_HEAD.size :]))
        while len(view) >= self._wanted - self._held:
            piece, view = view[: self._wanted - self._held], view[self._wanted - self._held :]
            if self._pieces:
                self._take(b"".join([*self._pieces, piece]))
            else:
                self._take(piece)
        if view:
            self._pieces.append(view)
            self._held += len(view)

    def _take(self, part: bytes | memoryview) -> None:
        """The next part of a frame: its sizes, its replies, or the last one's body."""
        self._pieces, self._held, replies = [], 0, self._replies
        if replies:
            replies[-1].body = bytes(part)
        elif self._tail < 0:
            self._wanted, self._tail = FRAME_HEAD.unpack(part)
            return
        else:
            replies = calls.decode_replies(part)
            if self._tail:
                self._wanted, self._replies = self._tail, replies
                return
        self._wanted, self._tail, self._replies = FRAME_HEAD.size, -1, []
        self.owner.answered(self, replies)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closed:
            self.owner.lost(self)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.abort()
