"""What a request format implements. The engine sees only the tensors that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import msgspec

from serving.core.routes import ModelSpec
from serving.core.specs import LoadOptions
from serving.core.tensors import Run, Signature, Tensors, slice_rows
from serving.protocol.wire import Buffer


@dataclass(frozen=True)
class Served:
    """The version that a codec works for."""

    name: str
    version: int
    signatures: Mapping[str, Signature]
    options: LoadOptions


class Request(msgspec.Struct, gc=False):
    """The model runs that a call needs. A codec may subclass it, to remember more."""

    runs: list[Run]
    examples: int = 0  # How many tf.Examples it carries.
    decoded: tuple[float, float] = (0.0, 0.0)  # From when to when, for a call that is timed.


class Codec(ABC):
    """One operation of one protocol. A gateway uses the class, and a replica an instance."""

    name: ClassVar[str]  # Identifies it in a Call.
    protocol: ClassVar[str]
    operation: ClassVar[str]
    streams: ClassVar[bool] = False  # A call may have any number of replies.

    def __init__(self, served: Served) -> None:
        self.served = served

    @staticmethod
    def find_model(body: Buffer) -> ModelSpec:
        """For a format that names the model in its body. Reads none of the tensors."""
        raise NotImplementedError

    @staticmethod
    def check_syntax(body: Buffer) -> None:
        """For a format whose syntax errors are reported before an unknown model is."""
        return None

    @abstractmethod
    def decode(self, body: Buffer) -> Request: ...

    @abstractmethod
    def encode(self, request: Request, results: list[Tensors]) -> bytes: ...

    def encode_end(self, request: Request) -> bytes:
        """What follows the last result of a stream, if anything."""
        return b""

    def decode_together(self, bodies: list[Any]) -> tuple[Request, list[int]] | None:
        """Several calls as one run of all their rows, with each call's rows. It may raise."""
        return None

    def encode_apart(self, request: Request, outputs: Tensors, sizes: list[int]) -> list[bytes]:
        """The reply to each call of `decode_together`."""
        ranges = pairwise(accumulate(sizes, initial=0))
        return [self.encode(request, [slice_rows(outputs, *each)]) for each in ranges]
