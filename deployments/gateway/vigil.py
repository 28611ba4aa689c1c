"""Keeps the gateway awake for a lone caller whose quick calls follow one another.

Waking takes a tenth of such a call. With any other traffic, the core is better left free.
"""

import asyncio
from time import monotonic

from deployments.gateway.lanes import Lane, SocketLane
from serving import machine

# From one call to the next, and so the longest that the gateway polls for a reply.
_QUICK_SECONDS = 0.001


class Vigil:
    def __init__(self) -> None:
        self._has_core = machine.cpus() > 1
        self._soon = asyncio.get_running_loop().call_soon
        self._lane: Lane | None = None  # Of the last message, if that was a lone call.
        self._sent_at = 0.0

    def sent(self, lane: Lane, alone: bool) -> None:
        """For every message, of any model."""
        follows = alone and lane is self._lane and lane.sent_at - self._sent_at < _QUICK_SECONDS
        self._lane, self._sent_at = lane if alone else None, lane.sent_at
        if follows and self._has_core and type(lane) is SocketLane:
            self._soon(self._poll, lane, lane.sent_at)

    def _poll(self, lane: Lane, sent_at: float) -> None:
        """A loop that has a callback to run looks at its sockets without sleeping."""
        if lane.waiting and sent_at == self._sent_at and monotonic() - sent_at < _QUICK_SECONDS:
            self._soon(self._poll, lane, sent_at)
