"""The lane to a replica on any node, by Serve handles.

A handle call costs three times as much as an item in a streamed reply. So a busy lane invites its
replica to call the gateway back: messages then flow in that call's reply, and answers in the
invitation's.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from deployments import worker
from serving.core import calls
from serving.core.calls import Message
from serving.core.reports import unpack
from serving.core.routes import Address
from serving.transport.lanes import Lane, Owner

_BUSY_SECONDS = 0.1  # Between two messages.
# Serve drains a replica or a gateway only when it has no open call.
_FEED_SECONDS = 2.0
_PAUSE_SECONDS = 20.0  # After a replica did not call back.
# A larger message gains nothing, and might outlast the replica's wait for it.
_FED_BYTES = 1 << 20


class Feed:
    """The messages for one invitation."""

    def __init__(self) -> None:
        self.key = uuid.uuid4().hex
        self.queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.invitation: asyncio.Task[None]
        self.reader: asyncio.Task[Any] | None = None  # The replica's call.


@dataclass
class Feeds:
    """Those of one gateway that wait for their replica's call."""

    gateway: str
    offered: dict[str, Feed] = field(default_factory=dict)

    async def read(self, key: str) -> AsyncIterator[bytes]:
        if not (feed := self.offered.pop(key, None)):
            return
        feed.reader = asyncio.current_task()
        try:
            while message := await feed.queue.get():
                yield message
        finally:
            feed.reader = None


class HandleHost:
    """A host's replicas, on any node."""

    def __init__(self, feeds: Feeds, name: str) -> None:
        self._handle, self._feeds = worker.connect(worker.REPLICA, name), feeds

    def open_lane(self, owner: Owner, replica: str) -> Lane:
        return HandleLane(owner, replica, self._handle, self._feeds)

    async def locate(self, instance: str) -> Address | None:
        found = await self._handle.locate.remote(instance)
        return unpack(Address, found) if found else None

    async def close(self) -> None:
        await self._handle.shutdown_async()


class HandleLane(Lane):
    def __init__(self, owner: Owner, replica: str, handle: Any, feeds: Feeds) -> None:
        super().__init__(owner, replica)
        self._run = handle.options(method_name="run", session_id=replica)
        self._follow = handle.options(method_name="follow", session_id=replica, stream=True)
        self._feeds, self._busy_until = feeds, 0.0
        self._no_offer_until = 0.0
        self._feed: Feed | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._carrier: asyncio.Task[None] | None = None  # The call that has the message.

    def send(self, message: Message) -> None:
        encoded, feed, now = calls.encode(message), self._feed, monotonic()
        if feed and feed.reader and not feed.invitation.done() and len(encoded) < _FED_BYTES:
            self._carrier = feed.invitation
            feed.queue.put_nowait(encoded)
        else:
            self._carrier = self._start(self._call(encoded))
            if not feed and self._no_offer_until < now < self._busy_until:
                self._offer_feed()
        self._busy_until = now + _BUSY_SECONDS

    def _start(self, call: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # In the context of a Python client's call, Serve would cancel it along with that call.
        task = asyncio.create_task(call, context=Context())
        task.add_done_callback(self._ended)
        self._calls.add(task)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._calls.discard(task)
        if task is self._carrier and self.waiting:
            self.owner.lost(self)

    async def _call(self, request: bytes | str) -> None:
        """Some replies may come early, with a ticket for the rest."""
        with suppress(Exception):
            while request:
                encoded, request = await self._run.remote(request)
                self.owner.answered(self, calls.decode_replies(encoded))

    def _offer_feed(self) -> None:
        self._feed = feed = Feed()
        self._feeds.offered[feed.key] = feed
        feed.invitation = self._start(self._invite(feed))
        asyncio.get_running_loop().call_later(_FEED_SECONDS, self._end_feed, feed)

    async def _invite(self, feed: Feed) -> None:
        with suppress(Exception):
            answers = self._follow.remote(self._feeds.gateway, feed.key)
            try:
                async for encoded in answers:
                    self.owner.answered(self, calls.decode_replies(encoded))
            finally:
                answers.cancel()
                if feed.reader:  # It may be stuck in a write to a frozen replica.
                    feed.reader.cancel()

    def _end_feed(self, feed: Feed) -> None:
        self._feed = None
        if self._feeds.offered.pop(feed.key, None):
            self._no_offer_until = monotonic() + _PAUSE_SECONDS
        feed.queue.put_nowait(None)
        if not feed.reader:
            feed.invitation.cancel()

    def close(self) -> None:
        self._carrier = None
        for task in self._calls:
            task.cancel()
