"""A message that a replica is answering, on either lane."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from serving.core.calls import Call, Fate, Message, Reply

T = TypeVar("T")
# Moves a message's calls from the first queue to the second.
Answer = Callable[[Message, deque[Call], deque[Reply]], None]


def give_back(todo: deque[Call], done: deque[Reply]) -> list[Reply]:
    """Take the unstarted and the finished calls away from the thread that answers them."""
    return [Reply.unanswered(Fate.GIVEN_BACK, call.index) for call in _take_all(todo)] + _take_all(
        done
    )


def _take_all(items: deque[T]) -> list[T]:
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(items.popleft())
    return taken
