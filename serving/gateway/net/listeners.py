"""Binds the server's listening sockets, or takes them over from the gateway that has them."""

import asyncio
import errno
import json
import os
import socket
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from serving.config.settings import Listener
from serving.errors import Code, ServingError

_BACKLOG = 4096


FLAGS = "port", "rest_api_port", "grpc_socket_path"


def bind_all(
    listener: Listener, shared: Mapping[str, socket.socket] = {}
) -> dict[str, socket.socket]:
    """By flag. All of them, or none. `shared` has those that are bound already."""
    sockets = dict(shared)
    for flag in FLAGS:
        if flag in sockets or not (place := getattr(listener, flag)):
            continue
        try:
            sockets[flag] = _unix(place) if isinstance(place, str) else _tcp(listener.host, place)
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
            code = Code.ALREADY_EXISTS if busy else Code.FAILED_PRECONDITION
            raise ServingError(
                code, f"Cannot listen on --{flag}={place}: {reason}. {cure}"
            ) from error
    return sockets


def _tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
    )
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listening


def _unix(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == errno.ECONNREFUSED and stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)  # Left by a server that was killed.
    return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)


def _places(listener: Listener) -> dict[str, str]:
    return {flag: f"{flag} {listener.host} {getattr(listener, flag)}" for flag in FLAGS}


class Sharing:
    """Offers a gateway's listening sockets to others of its app, so that no port ever closes."""

    def __init__(
        self, path: Path, listener: Listener, sockets: Mapping[str, socket.socket]
    ) -> None:
        self._path, self._sockets = path, sockets
        self._places = json.dumps([_places(listener)[flag] for flag in sockets]).encode()
        self._offer = _unix(str(path))
        self._offer.setblocking(False)
        asyncio.get_running_loop().add_reader(self._offer.fileno(), self._give)

    def _give(self) -> None:
        with suppress(OSError), self._offer.accept()[0] as asker:
            socket.send_fds(asker, [self._places], [s.fileno() for s in self._sockets.values()])

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._offer.fileno())
        self._offer.close()
        self._path.unlink(missing_ok=True)


def ask_for_sockets(offers: list[Path], listener: Listener) -> dict[str, socket.socket]:
    """Those that another gateway has for the same flags and addresses. Blocks."""
    wanted, found = {place: flag for flag, place in _places(listener).items()}, {}
    for path in offers:
        with socket.socket(socket.AF_UNIX) as asker, suppress(OSError, ValueError):
            asker.settimeout(2)
            if asker.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # Left by one that was killed.
            places, descriptors, _, _ = socket.recv_fds(asker, 1 << 16, len(FLAGS))
            for place, descriptor in zip(json.loads(places), descriptors, strict=True):
                if place in wanted and wanted[place] not in found:
                    found[wanted[place]] = socket.socket(fileno=descriptor)
                else:
                    os.close(descriptor)
    return found


def reserve(listener: Listener) -> list[socket.socket]:
    """Check that the ports are free, and keep the kernel from giving them out as random ones.

    These sockets do not listen, so a gateway can still bind beside them.
    """
    held = []
    for listening in bind_all(listener).values():
        family, address = listening.family, listening.getsockname()
        listening.close()
        if family != socket.AF_UNIX:
            held.append(each := socket.socket(family))
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(address)
    return held
