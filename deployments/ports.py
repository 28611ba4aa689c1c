"""Binds the server's listening sockets."""

import errno
import os
import socket
import stat

from serving.config.server import ServerConfig
from serving.errors import unusable

_BACKLOG = 4096


def bind_all(config: ServerConfig) -> dict[str, socket.socket]:
    """By flag. All of them, or none."""
    sockets: dict[str, socket.socket] = {}
    for flag in ("port", "rest_api_port", "grpc_socket_path"):
        if not (place := getattr(config, flag)):
            continue
        try:
            sockets[flag] = _unix(place) if isinstance(place, str) else _tcp(config.host, place)
        except OSError as error:
            for each in sockets.values():
                each.close()
            busy = error.errno == errno.EADDRINUSE
            cure = (
                f"Stop what listens there, or choose another --{flag}."
                if busy
                else "Check it and --host."
            )
            reason = str(error.strerror or error).partition(" (while")[0]
            raise unusable(f"Cannot listen on --{flag}={place}: {reason}. {cure}") from error
    return sockets


def _tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
    )


def _unix(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == errno.ECONNREFUSED and stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)  # Left by a server that was killed.
    return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)
