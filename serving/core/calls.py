"""What a gateway and a replica say to each other, on either transport.

During an upgrade the two may be of different releases, so fields are only ever added at the end.
"""

from collections import deque
from contextlib import suppress
from enum import IntEnum
from typing import Any, TypeVar

import msgspec

from serving.core.evidence import Difference
from serving.errors import Code, ServingError

T = TypeVar("T")
TIMED_OUT = ServingError(Code.DEADLINE_EXCEEDED, "The call timed out in the queue.")
# A message that is out this long is slow: the gateway opens another lane, and the replica gives
# back the calls that share it.
PATIENCE_SECONDS = 0.05
# Past this size of replies, the rest of a message is given back.
MESSAGE_REPLY_BYTES = 8 << 20
LARGE_BODY = 64 << 10  # A larger one is not copied to save a system call.


class Batching(msgspec.Struct, frozen=True, array_like=True):
    max_rows: int
    run_rows: int
    split: bool
    allowed_sizes: tuple[int, ...]
    pad: bool
    timeout_seconds: float
    max_queued_batches: int
    threads: int
    pool_name: str
    excluded: tuple[str, ...] = ()  # Signatures that a replica has seen mix rows.


class Turn(IntEnum):
    """A call that was lost with a replica may have crashed it, so it runs again with no other."""

    SHARED = 0
    WANTED = 1
    HELD = 2


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What only some calls ask for."""

    replay: bool = False  # It ran, or may have run, elsewhere: refuse it if it writes state.
    turn: Turn = Turn.SHARED
    judge: bool = False  # Say whether the outputs are finite.
    log: bool = False  # Return a PredictionLog too.
    keep_outputs: bool = False  # Return the output tensors too.
    # Another version's output tensors: compare with them, and return no body.
    reference: dict[str, bytes] | None = None
    threshold: float = 0.5  # Between the two classes of a one-column score.
    resume: str = ""  # The ticket of a stream: give its next result.
    close: bool = False  # Or end it.
    chain: tuple[str, ...] = ()  # The models that wait for this call, outermost first.
    trace: str = ""  # A `traceparent`, for the calls that this one leads to.
    timed: bool = False  # Say how long each stage took.
    profile: bool = False  # And each op.


class Call(msgspec.Struct, array_like=True, gc=False):
    codec: str
    body: memoryview
    options: Options | None = None
    index: int = 0  # Within its message.
    seconds_left: float = 0.0


class Message(msgspec.Struct, array_like=True, gc=False):
    instance: str
    calls: list[Call]
    batching: Batching | None = None
    automatic: bool = False  # Join calls where that is proven safe and measured to pay.


class Fate(IntEnum):
    """What became of one attempt at a call. Only an ANSWERED one has a code and a body."""

    ANSWERED = 0
    GIVEN_BACK = 1  # It had not begun when its message grew slow or large.
    NOT_LOADED = 2  # The replica does not hold that instance.
    NOT_REPLAYED = 3  # It writes state.
    HAS_TURN = 4  # The replica now waits to run it alone.
    # A gateway finds the rest for itself.
    LOST = 5  # Its replica died.
    RETIRED = 6  # Its version went away before it was sent.


class NotReplayed(BaseException):
    """A call that may have run before would write state. A model's `except` must not catch it."""


class OpTime(msgspec.Struct):
    name: str
    kind: str
    start_micros: int
    micros: int
    thread: int


class Extra(msgspec.Struct, omit_defaults=True):
    """What only some replies carry."""

    non_finite: bool = False
    outputs: dict[str, bytes] = {}  # TensorProtos, by signature and name.
    differences: dict[str, Difference] = {}
    log: bytes = b""
    examples: int = 0
    # (rows of callers, rows run) for each batch that this call led.
    batches: list[tuple[int, int]] = []
    ticket: str = ""  # Its stream has more.
    times: dict[str, float] = {}  # Seconds, by stage.
    ops: list[OpTime] = []
    apart: bool = False  # Automatic batching gains nothing on its message's calls.


class Reply(msgspec.Struct, array_like=True, gc=False):
    index: int = 0
    code: Code = Code.OK
    body: bytes = b""  # The error's text unless the code is OK.
    signature: str = ""
    run_seconds: float = 0.0  # In the model; 0 if the call did not get that far.
    work_seconds: float = 0.0  # Its share of the replica's time.
    rows: int = 1
    extra: Extra | None = None
    fate: Fate = Fate.ANSWERED
    version: int | None = None  # Filled in by the gateway.
    stream: Any = None  # Likewise, for the first reply of a stream.
    queue_seconds: float = 0.0  # Likewise.
    batch_rows: int = 0  # Of all callers, if it was part of a batch.

    @classmethod
    def of_error(cls, error: ServingError, index: int = 0) -> "Reply":
        return cls(index, error.code, error.message[:4096].encode(errors="replace"))

    @classmethod
    def unanswered(cls, fate: Fate, index: int = 0) -> "Reply":
        return cls(index, Code.UNAVAILABLE, b"The call was not answered.", fate=fate)

    def error(self) -> ServingError:
        return ServingError(self.code, self.body.decode())


def take_all(items: deque[T]) -> list[T]:
    """Empty a queue that another thread may be taking from too."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(items.popleft())
    return taken


encode = msgspec.msgpack.Encoder().encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_replies = msgspec.msgpack.Decoder(list[Reply]).decode
