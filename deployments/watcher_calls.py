"""Calls to the watcher. On a Ray that tenserve started, which has one node, they use a Unix socket.

That takes a fraction of a handle call's CPU, and needs no connection to Ray. Only this user can
reach the socket's folder.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from serving.errors import Code, ServingError

SOCKET = "watcher.sock"
Ask = Callable[..., Awaitable[Any]]  # Takes a method's name and arguments. May return an error.


async def listen(folder: Path, ask: Ask) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, EOFError):
            writer.write(pickle.dumps(await ask(*pickle.loads(await reader.read()))))

    return await asyncio.start_unix_server(answer, folder / SOCKET, backlog=4096)


async def by_socket(folder: Path, *call: Any) -> Any:
    """Waits for a watcher that is starting, as a handle call does."""
    while True:
        with suppress(ConnectionError, FileNotFoundError):
            reader, writer = await asyncio.open_unix_connection(folder / SOCKET)
            break
        await asyncio.sleep(0.05)
    with closing(writer):
        writer.write(pickle.dumps(call))
        writer.write_eof()
        return pickle.loads(await reader.read())


class WatcherClient:
    """Calls a method of the watcher, by its name. Raises only ServingError."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    async def __call__(self, method: str, *arguments: Any, seconds: float = 30) -> Any:
        try:
            answer = await asyncio.wait_for(self._ask(method, *arguments), seconds)
        except Exception as error:
            text = "The watcher is away. Try again shortly."
            raise ServingError(Code.UNAVAILABLE, text) from error
        if isinstance(answer, ServingError):
            raise answer
        return answer
