"""HTTP's and gRPC's envelopes: status codes, compression, message frames and timeouts."""

import re
import zlib
from urllib.parse import quote

import orjson

from serving.errors import Code, ServingError, invalid

_HTTP_STATUS = {
    **dict.fromkeys((Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.OUT_OF_RANGE), 400),
    **dict.fromkeys((Code.ALREADY_EXISTS, Code.ABORTED), 409),
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


def to_http(error: ServingError) -> tuple[int, bytes]:
    text = error.message[:4096].encode(errors="replace").decode()
    return _HTTP_STATUS.get(error.code, 500), orjson.dumps({"error": text})


def to_grpc(error: ServingError) -> list[tuple[bytes, bytes]]:
    text = error.message.encode(errors="replace")[:1024].decode(errors="ignore").strip()
    message = quote(text, safe=_PRINTABLE).encode()
    return [(b"grpc-status", b"%d" % error.code), (b"grpc-message", message)]


def too_large(limit: int) -> ServingError:
    message = f"The request is larger than the limit of {limit} bytes (--max_request_bytes)."
    return ServingError(Code.RESOURCE_EXHAUSTED, message)


def too_many_uploads() -> ServingError:
    return ServingError(Code.UNAVAILABLE, "Too many uploads at once (--max_queued_bytes).")


def decompress(data: bytes | memoryview, encoding: bytes, limit: int) -> bytes:
    if encoding.lower() not in (b"gzip", b"deflate"):
        name = encoding[:40].decode(errors="replace")
        raise ServingError(Code.UNIMPLEMENTED, f"The encoding {name!r} is not gzip or deflate.")
    stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
    try:
        plain = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise invalid(f"The body is not valid {encoding.decode()}: {error}") from error
    if len(plain) > limit:
        raise too_large(limit)
    if not stream.eof or stream.unused_data:
        raise invalid("The compressed body is cut short, or has more after its end.")
    return plain


def grpc_message(body: bytes, limit: int) -> memoryview:
    """The one message of a unary call, compressed if `body[0]` is set."""
    size = len(body) - 5
    if size != int.from_bytes(body[1:5]) or body[0] > 1:
        raise ServingError(Code.INTERNAL, "The call must carry exactly one whole gRPC message.")
    if size > limit:
        raise too_large(limit)
    return memoryview(body)[5:]


def grpc_frame(message: bytes) -> bytes:
    return len(message).to_bytes(5, "big") + message


def grpc_timeout(value: bytes) -> float:
    match = _TIMEOUT.fullmatch(value)
    if not match:
        raise ServingError(Code.INTERNAL, "The grpc-timeout header is malformed.")
    return int(match[1]) * _UNITS[match[2]]
