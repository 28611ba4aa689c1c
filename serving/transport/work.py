"""A message that a replica is answering, on either lane."""

from collections import deque
from collections.abc import Callable

from serving.core.calls import Call, Fate, Message, Reply, take_all

# Moves a message's calls from the first queue to the second.
Answer = Callable[[Message, deque[Call], deque[Reply]], None]


def give_back(todo: deque[Call], done: deque[Reply]) -> list[Reply]:
    """Take the unstarted and the finished calls away from the thread that answers them."""
    unstarted = [Reply.unanswered(Fate.GIVEN_BACK, call.index) for call in take_all(todo)]
    return unstarted + take_all(done)
