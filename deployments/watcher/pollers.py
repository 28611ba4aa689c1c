"""One thread for each model's storage, so that a store which hangs delays no other model."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.errors import ServingError
from serving.lifecycle.record import FORMAT, Record
from serving.lifecycle.state import Listing
from serving.loaders.base import LoadOptions
from serving.sources import records
from serving.sources.scan import Scanner
from serving.sources.storage import local_path

REMOTE_POLL_SECONDS = 30.0
# A poll that takes longer is reported as a warning.
POLL_DEADLINE_SECONDS = 30.0
# Among many models, files that were whole and at rest are listed again only now and then.
MODELS_PER_RECHECK = 50
# Unless the flag sets a period, base paths on disk are listed no more often than this in all.
_POLLS_PER_SECOND = 200


class Poller:
    def __init__(
        self,
        model: ModelConfig,
        options: LoadOptions,
        config: ServerConfig,
        interest: frozenset[int],
        tell: Callable[["Poller", Listing, Record | None], None],
    ) -> None:
        self.name, self.key = model.name, (model.base_path, options)
        self.interest = interest
        self._started_at = time.time()
        self.recheck_every = 1
        self.polling_since: float | None = None
        self._scanner = Scanner(model.base_path, model.model_platform, options)
        self.record_url = config.state_dir and records.record_url(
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
        at = self._scanner.last.listed_at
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

    def _run(self) -> None:
        record, polls, poked = None, hash(self.name), True
        told: Listing | None = None
        while not self._stopped:
            self.polling_since = started = time.time()
            polls += 1
            try:
                record = record or (
                    records.read_record(self.record_url) if self.record_url else Record(FORMAT)
                )
                recheck = poked or bool(told and told.problem) or polls % self.recheck_every == 0
                listing = self._scanner.scan(
                    started, self.interest, relist=not self._once, recheck=recheck
                )
            except ServingError as error:
                listing = Listing(problem=error.message)
            self.polling_since = None
            seen = replace(listing, listed_at=0, checked_at=0)
            if poked or seen != told or time.time() - started > POLL_DEADLINE_SECONDS:
                self._tell(self, listing, record)
                told = seen
            settling = any(each.changing or each.unsettled for each in listing.found.values())
            unfinished = listing.problem or any(found.problem for found in listing.found.values())
            wait = None if self._once and not (settling or unfinished) else self.period
            poked = self._wake.wait(min(self.period, 1.0) if settling else wait)
            if poked:
                self._wake.clear()
