"""Accepts connections on one listening socket, for either protocol."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Any

from serving.gateway.net.clients import Clients, Connection

_ACCEPTED_AT_ONCE = 16
_PAUSE_SECONDS = 0.05
_TURN_SECONDS, _TURNS_A_SECOND = 0.003, 32


class Port:
    def __init__(
        self,
        listening: socket.socket,
        clients: Clients,
        connect: Callable[[], Connection],
        tls: ssl.SSLContext | None,
    ) -> None:
        self.socket, self._clients, self._connect = listening, clients, connect
        self._loop = asyncio.get_running_loop()
        # After the shutdown timeout a closing connection is cut, even while its reply is moving.
        self._tls: dict[str, Any] = {}
        if tls:
            handshake = clients.listener.read_timeout_seconds
            self._tls = {
                "ssl": tls,
                "ssl_shutdown_timeout": 3600,
                "ssl_handshake_timeout": handshake,
            }
        self._given_until = 0.0
        listening.setblocking(False)
        self._resume()

    def _resume(self) -> None:
        if self.socket.fileno() >= 0:
            self._loop.add_reader(self.socket.fileno(), self._accept)

    def _accept(self) -> None:
        clients = self._clients
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                accepted = self.socket.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors or of memory, for now.
                clients.make_room()
                return self._pause(_PAUSE_SECONDS)
            # The kernel gives the lowest free number, so this shows how many are in use.
            crowded = accepted.fileno() >= clients.descriptor_ceiling
            if crowded and not clients.make_room():
                return accepted.close()
            task = self._loop.create_task(self._open(accepted))
            clients.handshakes[task] = accepted, monotonic()
            task.add_done_callback(clients.handshakes.pop)
            if clients.has_siblings and self._gives_way():
                return self._pause(_TURN_SECONDS)
            if crowded:
                return

    def _gives_way(self) -> bool:
        """So that clients which connect together are spread over the node's gateways."""
        now = monotonic()
        self._given_until = max(self._given_until, now - 1) + 1 / _TURNS_A_SECOND
        self._given_until = min(self._given_until, now + 1 / _TURNS_A_SECOND)
        return self._given_until <= now

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self._loop.call_later(seconds, self._resume)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._connect, accepted, **self._tls)
        except OSError:  # The client left, or failed its handshake.
            accepted.close()

    def close(self) -> None:
        """Stop accepting. A successor that shares the socket goes on."""
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()
