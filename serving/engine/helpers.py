"""Processes that decode large JSON bodies for a busy replica, whose own Python has one core."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from serving import memory
from serving.core.calls import Call
from serving.protocol.codec import Request, Served
from serving.protocol.codecs import CODECS
from serving.protocol.tfs.codecs import RestPredict

_SMALLEST, _LARGEST = 256 << 10, 32 << 20
_IDLE_SECONDS = 120.0


def is_worth_it(call: Call) -> bool:
    return _SMALLEST <= len(call.body) <= _LARGEST and call.codec == RestPredict.name


class Helpers:
    """They start when none is free, and end when they are idle or their replica has gone."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._idle: list[Connection] = []
        self._room = threading.Semaphore(most)
        self._turns = threading.Semaphore(most + 1)  # One call may be left to the replica.

    def decode(self, served: Served, call: Call) -> Request | None:
        """None if the replica should decode it, as when it is faulty."""
        with self._turns:
            try:
                helper = self._idle.pop()
            except IndexError:
                if self._room.acquire(blocking=False):
                    threading.Thread(target=self._run_one, daemon=True).start()
                return None
            with suppress(OSError, EOFError):
                helper.send(served)
                helper.send_bytes(call.body)
                request: Request | None = helper.recv()
                self._idle.append(helper)
                return request
        return None

    def _run_one(self) -> None:
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        helper = Connection(ours.detach())
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=theirs.fileno()
            )
        with suppress(OSError, EOFError):
            helper.recv()
            self._idle.append(helper)
        process.wait()
        with suppress(ValueError):
            self._idle.remove(helper)
        self._room.release()


def _serve(replica: Connection) -> None:
    memory.keep_buffers()
    replica.send("ready")
    while replica.poll(_IDLE_SECONDS):
        served, body, request = replica.recv(), replica.recv_bytes(), None
        with suppress(Exception):
            request = CODECS[RestPredict.name](served).decode(body)
        replica.send(request)


if __name__ == "__main__":
    with suppress(OSError, EOFError):
        _serve(Connection(0))
