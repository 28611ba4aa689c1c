"""The replica's end of the socket lane: one thread for each of a gateway's connections."""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from serving.core import calls
from serving.core.calls import LARGE_BODY, PATIENCE_SECONDS, Call, Message, Reply
from serving.transport.lanes import FRAME_HEAD
from serving.transport.work import Answer, give_back


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    todo: deque[Call] = field(default_factory=deque)
    done: deque[Reply] = field(default_factory=deque)
    writing: threading.Lock = field(default_factory=threading.Lock)
    shared_since: float = 0.0  # When it began a message of several calls.

    def send(self, replies: list[Reply]) -> None:
        """Each large body ends a frame."""
        first = 0
        for last, reply in enumerate(replies, 1):
            if len(tail := reply.body) > LARGE_BODY:
                reply.body = b""
                self._send_frame(replies[first:last], tail)
                first = last
        if first < len(replies):
            self._send_frame(replies[first:], b"")

    def _send_frame(self, replies: list[Reply], tail: bytes) -> None:
        head = calls.encode(replies)
        head = FRAME_HEAD.pack(len(head), len(tail)) + head
        if not tail:
            return self.socket.sendall(head)
        sent = self.socket.sendmsg([head, tail])
        if sent < len(head) + len(tail):
            self.socket.sendall(
                memoryview(head + tail)[sent:]
                if sent < len(head)
                else memoryview(tail)[sent - len(head) :]
            )


class SocketServer:
    def __init__(self, path: Path, answer: Answer) -> None:
        self.path, self._answer = path, answer
        self.connections: set[_Connection] = set()
        self._sharing = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(1024)
        for job in (self._accept, self._watch):
            threading.Thread(target=job, daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                accepted = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(accepted,), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or of threads, for now.
                accepted = None  # Closes it, so that the gateway turns to another replica.
                time.sleep(0.1)

    def _serve(self, accepted: socket.socket) -> None:
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        # With a timeout, Python waits in poll(). In recv(), each of the gateway's reads wakes it.
        accepted.settimeout(24 * 3600)
        self.connections.add(connection := _Connection(accepted))
        try:
            with (
                suppress(OSError),
                connection.socket,
                connection.socket.makefile("rb", LARGE_BODY) as stream,
            ):
                while head := stream.read(FRAME_HEAD.size):
                    size, tail = FRAME_HEAD.unpack(head)
                    message = calls.decode_message(stream.read(size))
                    if tail:
                        message.calls[-1].body = memoryview(stream.read(tail))
                    self._handle(connection, message)
                    del message  # Or an idle connection would keep its last body.
        finally:
            self.connections.discard(connection)

    def _handle(self, connection: _Connection, message: Message) -> None:
        connection.todo.extend(message.calls)
        if len(message.calls) > 1:
            connection.shared_since = time.monotonic()
            if not self._sharing.is_set():
                self._sharing.set()
        self._answer(message, connection.todo, connection.done)
        with connection.writing:
            connection.shared_since = 0.0
            replies = list(connection.done)
            connection.done.clear()
            if replies:
                connection.send(replies)

    def _watch(self) -> None:
        """Return the finished and the unstarted calls of a message that is taking long."""
        while self._sharing.wait():
            self._sharing.clear()
            time.sleep(PATIENCE_SECONDS)
            for connection in list(self.connections):
                if not connection.shared_since:
                    continue
                self._sharing.set()
                with connection.writing, suppress(OSError):
                    slow = 0 < connection.shared_since < time.monotonic() - PATIENCE_SECONDS
                    if slow and (replies := give_back(connection.todo, connection.done)):
                        connection.send(replies)
