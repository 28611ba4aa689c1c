"""The one error type, with gRPC's status codes."""

import re
from enum import IntEnum

# TensorFlow Serving's exit code for a server that cannot start.
CANNOT_START = 255


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class ServingError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        # Pickle rebuilds an exception from its args, and this one crosses processes.
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def unusable(message: str) -> ServingError:
    """An export, or a state of the server, that the operator has to mend."""
    return ServingError(Code.FAILED_PRECONDITION, message)


_USER_INFO = re.compile(r"(?<=://)[^/\s:]*:[^\s@]*@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]*")
_SETTING = re.compile(
    r"(?i)\b(AccountKey|SharedAccessSignature|sig|Signature|Credential|token)=[^;&\s'\"]+"
)


def redact(text: str) -> str:
    """Take out the passwords and signatures that URLs and storage errors can hold."""
    return _SETTING.sub(r"\1=***", _QUERY.sub(r"\1***", _USER_INFO.sub("***@", text)))


def describe(error: BaseException) -> str:
    """One line about any exception, fit for a log or a status."""
    text = str(error) if isinstance(error, ServingError) else f"{type(error).__name__}: {error}"
    return redact(" ".join(text[:2000].split()))
