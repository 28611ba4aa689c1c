"""The gateways of one node give each other their series, so that a scrape of any has the sum."""

import asyncio
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from serving.errors import Code, ServingError

_ANSWER_SECONDS = 5.0


class Siblings:
    def __init__(self, prefix: Path, own_series: Callable[[], bytes]) -> None:
        """`prefix` starts the path of each one's socket."""
        self._prefix, self._own_series = prefix, own_series
        self._path = prefix.with_name(f"{prefix.name}-{os.getpid()}-{id(self) % 9973}")

    async def open(self) -> None:
        self._server = await asyncio.start_unix_server(self._give, self._path)

    def _give(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(self._own_series())

    async def series(self) -> list[bytes]:
        """Raises if one is silent: a smaller sum would look like a restart."""
        paths = set(self._prefix.parent.glob(f"{self._prefix.name}-*")) - {self._path}
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return [each for each in await asyncio.gather(*map(_ask, paths)) if each]
        except (TimeoutError, OSError) as error:
            raise ServingError(Code.UNAVAILABLE, "A gateway of this node is silent.") from error

    def close(self) -> None:
        self._server.close()
        self._path.unlink(missing_ok=True)


async def _ask(path: Path) -> bytes:
    try:
        reader, writer = await asyncio.open_unix_connection(path)
    except (ConnectionRefusedError, FileNotFoundError):  # It was killed, or has just left.
        path.unlink(missing_ok=True)
        return b""
    with closing(writer):
        return await reader.read()
