"""What a gateway and a replica say to each other, on either lane."""

import struct
from enum import IntEnum

import msgspec


class Method(IntEnum):
    REST_PREDICT = 0
    REST_CLASSIFY = 1
    REST_REGRESS = 2
    PREDICT = 3
    CLASSIFY = 4
    REGRESS = 5
    MULTI_INFERENCE = 6


# Call.flags
REPLAY = 1  # Ran, or may have run, elsewhere: refuse it if its signature writes state.
SUSPECT = 8  # Was lost with a replica: run it with no other, and say when it starts.
JUDGE = 2  # Say whether the outputs are finite.
LOG = 4  # Return a PredictionLog too.

# Reply.code, beside gRPC's
NOT_RUN = -1  # Send it again.
NOT_HERE = -2  # This replica does not hold that version: send it to another.
NOT_REPLAYED = -3
ABANDONED = -4  # The caller left.
STARTED = -5  # A suspect is running, and its reply is to come.
TIMED_OUT = b"The call timed out in the queue."

# A message that is out this long is slow: the gateway opens another lane, and the replica gives
# back the calls that share it.
PATIENCE_SECONDS = 0.05
# Past this size of replies, the rest of a message is given back.
MESSAGE_REPLY_BYTES = 8 << 20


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


class Call(msgspec.Struct, array_like=True, gc=False):
    index: int
    method: int
    flags: int
    seconds_left: float
    body: memoryview
    # Another version's reply to the same body: compare with it, and return no outputs.
    reference: bytes | None = None


class Message(msgspec.Struct, array_like=True, gc=False):
    instance: str
    calls: list[Call]
    batching: Batching | None = None


class Difference(msgspec.Struct):
    """One output beside the serving version's. State files hold these."""

    mismatched: int = 0  # Calls in which the shape or dtype differed.
    largest: float = 0.0
    total: float = 0.0
    values: int = 0
    rows: int = 0
    agreeing_rows: int = 0


class Extra(msgspec.Struct):
    """What only some replies carry."""

    non_finite: bool = False
    differences: dict[str, Difference] = {}
    log: bytes = b""
    examples: int = 0
    # (rows of callers, rows run) for each batch that this call led.
    batches: list[tuple[int, int]] = []


class Reply(msgspec.Struct, array_like=True, gc=False):
    index: int
    code: int
    body: bytes  # The error's text unless the code is OK.
    signature: str = ""
    run_seconds: float = 0.0  # In the model; 0 if the call did not get that far.
    work_seconds: float = 0.0  # Its share of the replica's time.
    rows: int = 1
    extra: Extra | None = None
    version: int | None = None  # Filled in by the gateway.


# A frame on the socket lane: two sizes, a msgpack value, then the body of a large lone call, which
# is kept out of the msgpack value so that neither side copies it.
FRAME_HEAD = struct.Struct("<II")
LARGE_BODY = 64 << 10
encode = msgspec.msgpack.Encoder().encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_replies = msgspec.msgpack.Decoder(list[Reply]).decode
