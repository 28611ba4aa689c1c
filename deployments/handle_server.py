"""The replica's end of the handle lane."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import Any

from serving.core import calls
from serving.core.calls import PATIENCE_SECONDS, Reply
from serving.transport.work import Answer, give_back

# How long replies wait for a gateway that may have died.
_KEEP_SECONDS = 60.0
# A feed from a node that has vanished would keep Serve from draining this replica.
_SILENT_SECONDS = 10.0


class HandleServer:
    def __init__(self, answer: Answer, threads: Executor) -> None:
        self._answer, self._threads = answer, threads
        self._slow: dict[str, tuple[asyncio.Future[None], deque[Reply]]] = {}

    async def run(self, request: bytes | str) -> tuple[bytes, str]:
        """Takes a message or a ticket. Gives replies, and a ticket if a slow one is to come."""
        if isinstance(request, str):
            work, done = self._slow.pop(request)
            await work
            return calls.encode(list(done)), ""
        loop, message = asyncio.get_running_loop(), calls.decode_message(request)
        todo, done, count = deque(message.calls), deque[Reply](), len(message.calls)
        work = loop.run_in_executor(self._threads, self._answer, message, todo, done)
        while count > 1 and not (await asyncio.wait([work], timeout=PATIENCE_SECONDS))[0]:
            if early := give_back(todo, done):
                return calls.encode(early), self._keep(work, done) if len(early) < count else ""
        await work
        return calls.encode(list(done)), ""

    async def follow(self, feed: Any) -> AsyncIterator[bytes]:
        """`feed` is a gateway's streamed reply."""
        try:
            while True:
                async with asyncio.timeout(_SILENT_SECONDS):
                    request = await anext(feed, None)
                if request is None:
                    return
                while request:
                    replies, request = await self.run(request)
                    yield replies
        finally:
            feed.cancel()

    def _keep(self, work: asyncio.Future[None], done: deque[Reply]) -> str:
        ticket, later = uuid.uuid4().hex, work.get_loop().call_later
        self._slow[ticket] = work, done
        work.add_done_callback(lambda _: later(_KEEP_SECONDS, self._slow.pop, ticket, None))
        return ticket
