"""A stream that is open on one replica, as its gateway sees it."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from serving.core.calls import Call, Options, Reply
from serving.gateway.scheduler import Pending

_CLOSE_SECONDS = 60.0


class Owner(Protocol):
    streams: set["OpenStream"]

    def enqueue(self, pending: Pending, now: float) -> None: ...


class OpenStream:
    def __init__(self, owner: Owner, replica: str, ticket: str, first: Reply) -> None:
        self._owner, self._replica, self._ticket = owner, replica, ticket
        self._version, self._signature = first.version, first.signature
        self.claimed = False  # Or nobody wants its further results.
        self._pulling: Pending | None = None
        owner.streams.add(self)

    def claim(self) -> "OpenStream":
        self.claimed = True
        return self

    def pull(self, deadline: float, then: Callable[[Any, Reply], object]) -> None:
        self._pulling = self._send(Options(resume=self._ticket), deadline, then)

    def close(self) -> None:
        if self._pulling:
            self._pulling.cancel()
        self._send(Options(resume=self._ticket, close=True), monotonic() + _CLOSE_SECONDS, _ignore)
        self._owner.streams.discard(self)

    def ending(self, last: Reply) -> Reply:
        """What to count it as."""
        return Reply(0, last.code, b"", self._signature, last.run_seconds, version=self._version)

    def _send(
        self, options: Options, deadline: float, then: Callable[[Any, Reply], object]
    ) -> Pending:
        call = Call("", memoryview(b""), options)
        self._owner.enqueue(
            pending := Pending(call, deadline, then, replica=self._replica), monotonic()
        )
        return pending


def _ignore(pending: Pending, reply: Reply) -> None:
    pass
