"""The gRPC port's connections, on h2corn."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import ExitStack
from typing import Any

import h2corn

from deployments.tls import pem_file
from serving.config.settings import Listener, Tls

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]


class Port:
    """Serves one ASGI app on one listening socket."""

    def __init__(
        self, app: Any, listening: socket.socket, listener: Listener, tls: Tls | None
    ) -> None:
        config, channel = listener.config, listener.channel
        self._app, self._socket, self._files = app, listening, ExitStack()
        self._age = channel.get("max_connection_age_ms", 0) / 1e3
        self._servers: dict[h2corn.Server, asyncio.Task[None]] = {}
        self._aging: asyncio.Task[None] | None = None
        stall = config.read_timeout_seconds
        self._options: dict[str, Any] = {
            "grpc": True,
            "lifespan": "off",
            "access_log": False,
            "date_header": False,
            "runtime_threads": 1,
            "max_request_body_size": 0,  # The app counts, so as to answer with a gRPC status.
            "max_concurrent_streams": channel.get("max_concurrent_streams", 1024),
            "timeout_keep_alive": channel.get("max_connection_idle_ms", 0) / 1e3
            or config.idle_timeout_seconds,
            "timeout_request_header": stall,
            "timeout_request_body_idle": stall,
            "timeout_graceful_shutdown": channel.get("max_connection_age_grace_ms", 0) / 1e3
            or config.shutdown_timeout_seconds,
            # Without a policy, gRPC calls are exempt from the timeouts.
            "request_policies": (
                h2corn.RequestPolicy(
                    path="/*",
                    max_request_body_size=0,
                    timeout_request_body_idle=stall,
                    h2_timeout_response_stall=stall,
                ),
            ),
        }
        if tls:
            self._options |= {
                "certfile": self._file(tls.server_cert),
                "keyfile": self._file(tls.server_key),
            }
            if tls.client_verify:
                self._options |= {"ca_certs": self._file(tls.custom_ca), "cert_reqs": "required"}
        if "keepalive_time_ms" in channel and listening.family != socket.AF_UNIX:
            _keep_alive(
                listening, channel["keepalive_time_ms"], channel.get("keepalive_timeout_ms", 20_000)
            )

    def _file(self, text: str) -> str:
        return self._files.enter_context(pem_file(text))

    async def open(self) -> None:
        await self._start_server()
        if self._age:
            self._aging = asyncio.create_task(self._limit_age())

    async def _start_server(self) -> None:
        config = h2corn.Config(bind=(f"fd://{self._socket.fileno()}",), **self._options)
        server = h2corn.Server(self._app, config)
        task = self._servers[server] = asyncio.create_task(server.serve())
        task.add_done_callback(lambda _: self._servers.pop(server))
        await server.wait_started()

    async def _limit_age(self) -> None:
        """A fresh server takes over the socket, and the old one sends its clients GOAWAY."""
        while True:
            await asyncio.sleep(self._age)
            old = list(self._servers)
            await self._start_server()
            for server in old:
                server.shutdown()

    async def close(self) -> None:
        """Stop accepting, and let accepted calls finish."""
        if self._aging:
            self._aging.cancel()
        for server in self._servers:
            server.shutdown()
        self._socket.close()
        await asyncio.gather(*self._servers.values(), return_exceptions=True)
        self._files.close()


def _keep_alive(listening: socket.socket, idle_ms: int, timeout_ms: int) -> None:
    """TCP's probes stand in for HTTP/2 pings. Accepted sockets inherit the settings."""
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    seconds = {socket.TCP_KEEPIDLE: idle_ms // 1000, socket.TCP_KEEPINTVL: timeout_ms // 3000}
    for option, value in (seconds | {socket.TCP_KEEPCNT: 3}).items():
        listening.setsockopt(socket.IPPROTO_TCP, option, min(max(value, 1), 32767))
