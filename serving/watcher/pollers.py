"""One thread for each model's storage, so that a store which hangs delays no other model."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from dataclasses import replace

from serving.core.record import Record
from serving.core.specs import Listing, LoadOptions
from serving.errors import ServingError
from serving.lifecycle.controller import Controller
from serving.lifecycle.state import Desired
from serving.sources import records
from serving.sources.scan import Scanner
from serving.storage import local_path

REMOTE_POLL_SECONDS = 30.0
# A poll that takes longer is reported as a warning.
POLL_DEADLINE_SECONDS = 30.0
# Among many models, files that were whole and at rest are listed again only now and then.
MODELS_PER_RECHECK = 50
# Unless the flag sets a period, base paths on disk are listed no more often than this in all.
_POLLS_PER_SECOND = 200


def _key(desired: Desired) -> tuple[str, str, LoadOptions]:
    """A change in this takes a new poller."""
    return desired.config.base_path, desired.config.model_platform, desired.options


class Poller:
    def __init__(
        self,
        desired: Desired,
        interest: frozenset[int],
        tell: Callable[["Poller", Listing, Record | None], None],
    ) -> None:
        model, options, config = desired.config, desired.options, desired.server
        self.name, self.key = model.name, _key(desired)
        self.interest = interest
        self._started_at = time.time()
        self.recheck_every = 1
        self.polling_since: float | None = None
        self.scanner = Scanner(model.base_path, model.model_platform, options)
        self._record: Record | None = None
        self._record_due = 0.0
        self._record_url = config.state_dir and records.record_url(
            config.state_dir, model.name, model.base_path
        )
        usual = 1.0 if local_path(model.base_path) else REMOTE_POLL_SECONDS
        asked = config.file_system_poll_wait_seconds
        self._once = asked is not None and asked <= 0
        self.period = asked if asked and asked > 0 else usual
        self._adapts = asked is None
        self._tell, self._stopped, self._wake = tell, False, threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def listed_at(self) -> float:
        """A base path that is read only once does not grow stale."""
        at = self.scanner.last.listed_at
        return time.time() if at and self._once else at or self._started_at

    def pace(self, models: int) -> None:
        """Keeps the cost of polling down, as one of this many."""
        if self._adapts and local_path(self.key[0]):
            self.period = max(1.0, models / _POLLS_PER_SECOND)
        self.recheck_every = 1 + models // MODELS_PER_RECHECK

    def poke(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _read_record(self, now: float) -> bool:
        """Again and again, since another server may write it. Returns whether it is new."""
        before, url = self._record, self._record_url
        if not url:
            self._record = before or Record()
        elif not before or now >= self._record_due:
            self._record_due = now + (
                self.recheck_every - 1 if local_path(url) else REMOTE_POLL_SECONDS
            )
            try:
                self._record = records.read_record(url)
            except ServingError:
                if not before:
                    raise
        return self._record != before

    def _run(self) -> None:
        polls, poked = hash(self.name), True
        told: Listing | None = None
        while not self._stopped:
            self.polling_since = started = time.time()
            polls += 1
            try:
                poked |= self._read_record(started)
                recheck = poked or bool(told and told.problem) or polls % self.recheck_every == 0
                listing = self.scanner.scan(
                    started, self.interest, relist=not self._once, recheck=recheck
                )
                if not (told or self.interest) and listing.folders:  # It is most likely wanted.
                    listing = self.scanner.scan(started, [max(listing.folders)], relist=False)
            except ServingError as error:
                listing = Listing(problem=error.message)
            self.polling_since = None
            seen = replace(listing, listed_at=0, checked_at=0)
            if poked or seen != told or time.time() - started > POLL_DEADLINE_SECONDS:
                self._tell(self, listing, self._record)
                told = seen
            settling = any(each.changing or each.unsettled for each in listing.found.values())
            unfinished = listing.problem or any(found.problem for found in listing.found.values())
            pause = None if self._once and not (settling or unfinished) else self.period
            poked = self._wake.wait(min(self.period, 1.0) if settling else pause)
            if poked:
                self._wake.clear()


class Pollers:
    """Keeps a poller for each model, and passes on what they find."""

    def __init__(
        self, controller: Controller, reread_settings: Callable[[str], Awaitable[None]]
    ) -> None:
        """`reread_settings` is awaited before the new files of a model under the root count."""
        self._reread_settings = reread_settings
        self._controller, self._loop = controller, asyncio.get_running_loop()
        self._by_name: dict[str, Poller] = {}

    def update(self, stepped: set[str], now: float) -> None:
        controller, pollers = self._controller, self._by_name
        to_scan, controller.journal.to_scan = controller.journal.to_scan, set()
        for name in stepped | to_scan:
            entry, poller = controller.entries.get(name), pollers.get(name)
            desired = entry.desired if entry and entry.is_configured() else None
            if poller and not (desired and poller.key == _key(desired)):
                pollers.pop(name).stop()
            if desired and name in pollers:
                pollers[name].interest = controller.interest(name)
                if name in to_scan:
                    pollers[name].poke()
            elif desired:
                pollers[name] = Poller(desired, controller.interest(name), self._told)
            if desired:
                # Those that load on demand count twice, since most of them are seldom called.
                pollers[name].pace(len(controller.entries) + len(controller.residency.usage))
        for name, poller in pollers.items():
            hangs = now - (poller.polling_since or now) > POLL_DEADLINE_SECONDS
            if hangs and not controller.entries[name].listing.problem:
                problem = f"Its storage has not answered for {POLL_DEADLINE_SECONDS:g} s."
                controller.hear_listing(name, poller.key[0], poller.scanner.failed(problem), None)

    def _told(self, poller: Poller, listing: Listing, record: Record | None) -> None:
        """Runs on the poller's thread, which waits, so that its listings arrive in order."""
        heard = asyncio.run_coroutine_threadsafe(self._hear(poller, listing, record), self._loop)
        wait([heard])

    async def _hear(self, poller: Poller, listing: Listing, record: Record | None) -> None:
        entry = self._controller.entries.get(poller.name)
        before = entry.listing if entry and entry.from_root else Listing()
        if before.folders and (before.folders, before.found) != (listing.folders, listing.found):
            await self._reread_settings(poller.name)
        if self._by_name.get(poller.name) is poller:
            self._controller.hear_listing(poller.name, poller.key[0], listing, record)

    def listed_at(self) -> dict[str, float]:
        return {name: each.listed_at() for name, each in self._by_name.items()}

    def stop(self) -> None:
        while self._by_name:
            self._by_name.popitem()[1].stop()
