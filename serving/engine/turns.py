"""Runs a call that may have crashed a replica alone, so that a second crash is its own."""

import threading
import time

# A turn ends after this long whatever happens, so that a slow call cannot stop all others.
_TURN_SECONDS = 2.0
_POLL_SECONDS = 0.001


class Turns:
    def __init__(self) -> None:
        self.running: set[int] = set()  # The threads that are answering a message.
        self.taken_until = 0.0
        self._taking = threading.Lock()

    def enter(self) -> None:
        """For any message but the one whose turn it is."""
        own = threading.get_ident()
        self.running.add(own)
        while self.taken_until and time.monotonic() < self.taken_until:
            self.running.discard(own)
            time.sleep(_POLL_SECONDS)
            self.running.add(own)

    def leave(self) -> None:
        self.running.discard(threading.get_ident())

    def take(self) -> None:
        """Wait for the last turn to end, and then for the messages that have begun."""
        with self._taking:
            while time.monotonic() < self.taken_until:
                time.sleep(_POLL_SECONDS)
            self.taken_until = (patience := time.monotonic() + _TURN_SECONDS) + _TURN_SECONDS
            while self.running and time.monotonic() < patience:
                time.sleep(_POLL_SECONDS)

    def end(self) -> None:
        self.taken_until = 0.0
