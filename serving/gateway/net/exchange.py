"""One request and its reply, on either protocol, and the states that it passes through."""

from typing import Any, Protocol

import msgspec

from serving.protocol import framing

Headers = dict[bytes, bytes]  # By lower-case name.
# States.
HEAD, BODY, RECEIVED, ANSWERED, ERROR = "head", "body", "received", "answered", "error"
# Events. One that this table lacks for a state leads to ERROR, and nothing leads out of that.
ADMIT, DATA, END, ANSWER, FAIL = "admit", "data", "end", "answer", "fail"
TRANSITIONS: dict[str, dict[str, str]] = {
    HEAD: {ADMIT: BODY},
    BODY: {DATA: BODY, END: RECEIVED, ANSWER: ANSWERED},
    RECEIVED: {ANSWER: ANSWERED},
    ANSWERED: {},
    ERROR: {},
}
# All that a caller without a key may send. It is not counted against other callers' uploads.
KEYLESS_BODY_BYTES = 1024


class Work(Protocol):
    """What is being done for a call, and ends if its client leaves."""

    def cancel(self) -> object: ...


class Exchange(msgspec.Struct):
    connection: Any
    method: bytes
    path: bytes
    headers: Headers
    started: float
    state: str = HEAD
    authorized: bool = False
    work: Work | None = None
    parts: list[bytes] = []  # Of the body.
    size: int = 0

    def move(self, event: str) -> bool:
        """Returns whether the event was in order."""
        self.state = TRANSITIONS[self.state].get(event, ERROR)
        return self.state is not ERROR

    def receive(self, data: bytes, limit: int, allowance: int = 0) -> None:
        self.parts.append(data)
        self.size += len(data)
        if self.authorized:
            self.connection.clients.reserve_upload(len(data))
        if self.size - allowance > (limit := limit if self.authorized else KEYLESS_BODY_BYTES):
            raise framing.too_large(limit)

    def take_body(self) -> bytes:
        if self.authorized:
            self.connection.clients.uploading -= self.size
        parts, self.parts, self.size = self.parts, [], 0
        return b"".join(parts)
