"""A version's open streams. A gateway asks for each further result, so none is made unasked."""

import threading
import time
import uuid
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field

from serving.core.tensors import Tensors
from serving.errors import Code, ServingError
from serving.protocol.codec import Codec, Request

_MAX_OPEN = 4096
_FORGOTTEN_SECONDS = 600.0  # Its gateway must have died.


@dataclass
class Stream:
    results: Generator[Tensors, None, None]
    codec: Codec
    request: Request
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    asked_at: float = field(default_factory=time.monotonic)
    in_use: threading.Lock = field(default_factory=threading.Lock)
    closed: bool = False


class Streams:
    def __init__(self) -> None:
        self.open: dict[str, Stream] = {}

    def begin(self, stream: Stream) -> Stream:
        if len(self.open) >= _MAX_OPEN:
            raise ServingError(Code.UNAVAILABLE, f"The replica has {_MAX_OPEN} open streams.")
        self.open[stream.ticket] = stream
        return stream

    def find(self, ticket: str) -> Stream:
        if not (stream := self.open.get(ticket)):
            raise ServingError(Code.UNAVAILABLE, "The stream was lost with its replica.")
        return stream

    def next(self, stream: Stream) -> Tensors | None:
        """None after the last result."""
        outputs = None
        try:
            with stream.in_use:
                outputs, stream.asked_at = next(stream.results, None), time.monotonic()
        finally:
            if outputs is None or stream.closed:
                self.close(stream.ticket)
        return outputs

    def close(self, ticket: str) -> None:
        """A generator that is running is closed when it next yields."""
        if stream := self.open.get(ticket):
            stream.closed = True
            if stream.in_use.acquire(blocking=False):
                self.open.pop(ticket, None)
                with suppress(Exception):  # Nobody is left to tell.
                    stream.results.close()
                stream.in_use.release()

    def forgotten(self) -> list[str]:
        long_ago = time.monotonic() - _FORGOTTEN_SECONDS
        return [each.ticket for each in list(self.open.values()) if each.asked_at < long_ago]
