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
                self._loop.remove_reader(self.socket.fileno())
                self._loop.call_later(_PAUSE_SECONDS, self._resume)
                return
            # The kernel gives the lowest free number, so this shows how many are in use.
            crowded = accepted.fileno() >= clients.descriptor_ceiling
            if crowded and not clients.make_room():
                return accepted.close()
            task = self._loop.create_task(self._open(accepted))
            clients.handshakes[task] = accepted, monotonic()
            task.add_done_callback(clients.handshakes.pop)
            if crowded:
                return

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._connect, accepted, **self._tls)
        except OSError:  # The client left, or failed its handshake.
            accepted.close()

    def close(self) -> None:
        """Stop accepting. A successor that shares the socket goes on."""
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()
