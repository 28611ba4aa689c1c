"""Carries a model's calls to other models: a Unix socket from its replica to its node's gateway."""

import asyncio
import os
import random
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from serving.core import calls
from serving.core.calls import Call, Fate, Reply
from serving.errors import Code, ServingError

_SIZE = struct.Struct("<I")
_decode_call = msgspec.msgpack.Decoder(Call).decode
_decode_reply = msgspec.msgpack.Decoder(Reply).decode
_GOODBYE = Reply.unanswered(Fate.RETIRED)  # A gateway that leaves has not read this call.
_MAX_WAIT_SECONDS = 900.0
_GRACE_SECONDS = 1.0  # For the gateway's own word that a deadline has passed.


def _frame(value: Call | Reply) -> tuple[bytes, bytes]:
    data = calls.encode(value)
    return _SIZE.pack(len(data)), data


class Client:
    """Blocks. Each call that is in flight has a connection of its own."""

    def __init__(self, prefix: Path) -> None:
        """`prefix` starts the paths of the gateways' sockets."""
        self._prefix = prefix
        self._idle: list[tuple[socket.socket, BinaryIO]] = []

    def send(self, call: Call) -> Reply:
        deadline = time.monotonic() + call.seconds_left
        give_up = min(deadline, time.monotonic() + _MAX_WAIT_SECONDS)
        while (now := time.monotonic()) < give_up:
            call.seconds_left = deadline - now
            if not (link := self._take()):
                time.sleep(0.02)
            elif reply := self._exchange(link, call):
                return reply
        return Reply.of_error(calls.TIMED_OUT)

    def _take(self) -> tuple[socket.socket, BinaryIO] | None:
        with suppress(IndexError):
            return self._idle.pop()
        paths = list(self._prefix.parent.glob(f"{self._prefix.name}.calls-*"))
        for path in random.sample(paths, len(paths)):
            connection = socket.socket(socket.AF_UNIX)
            if not connection.connect_ex(str(path)):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                return connection, connection.makefile("rb")
            connection.close()
        return None

    def _exchange(self, link: tuple[socket.socket, BinaryIO], call: Call) -> Reply | None:
        """None if the call has surely not run."""
        (connection, stream), sent, reply = link, False, None
        connection.settimeout(min(call.seconds_left, 24 * 3600) + _GRACE_SECONDS)
        with suppress(OSError, struct.error, msgspec.DecodeError):
            connection.sendall(b"".join(_frame(call)))
            sent = True
            reply = _decode_reply(stream.read(*_SIZE.unpack(stream.read(_SIZE.size))))
        if reply and reply.fate is not Fate.RETIRED:
            self._idle.append(link)
            return reply
        stream.close()
        connection.close()
        lost = ServingError(Code.UNAVAILABLE, "The gateway ended during the call.")
        return Reply.of_error(lost) if sent and not reply else None


# Leads to one call of its second argument. Returns what cancels that.
Submit = Callable[[Call, Callable[[Reply], None]], Callable[[], object]]


class _Connection(asyncio.Protocol):
    def __init__(self, server: "Server") -> None:
        self._server, self._received = server, bytearray()
        self.cancel: Callable[[], object] | None = None  # While a call is in flight.
        self.busy = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += data
        held = self._received
        if len(held) >= _SIZE.size and len(held) == _SIZE.size + _SIZE.unpack_from(held)[0]:
            self._received, self.busy = bytearray(), True
            self.cancel = self._server.submit(
                _decode_call(memoryview(held)[_SIZE.size :]), self.answer
            )

    def answer(self, reply: Reply) -> None:
        self.busy = False
        if not self.transport.is_closing():
            self.transport.writelines(_frame(Reply(0, reply.code, reply.body, fate=reply.fate)))

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        if self.busy and self.cancel:
            self.cancel()


class Server:
    def __init__(self, prefix: Path, submit: Submit) -> None:
        self._path = prefix.with_name(f"{prefix.name}.calls-{os.getpid()}-{id(self) % 9973}")
        self.submit, self.connections = submit, set[_Connection]()

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(
            lambda: _Connection(self), self._path, backlog=1024
        )

    async def close(self, seconds: float) -> None:
        """Let the calls in flight finish, and send later ones to another gateway."""
        self._path.unlink(missing_ok=True)
        self._server.close()
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            for each in [each for each in self.connections if not each.busy]:
                each.answer(_GOODBYE)
                each.transport.close()
            await asyncio.sleep(0.01)
