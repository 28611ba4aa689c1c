"""Works out which versions a model would serve, without loading any."""

import time

from serving.core.record import Record
from serving.lifecycle import policy
from serving.lifecycle.state import Desired, Model, Observed, Status
from serving.sources import records
from serving.sources.scan import Scanner


def preview(desired: Desired) -> Model:
    """Blocks."""
    config, state_dir = desired.config, desired.server.state_dir
    url = state_dir and records.record_url(state_dir, config.name, config.base_path)
    record = records.read_record(url) if url else Record()
    scanner = Scanner(config.base_path, config.model_platform, desired.options)
    listing = scanner.scan(0, ())
    while True:  # `latest` looks further down each time it finds a broken version.
        model = Model(desired, Observed(listing=listing, record=record))
        aspired = policy.aspire(model, record, (), time.time())
        versions = tuple(sorted(aspired.all() & listing.folders.keys(), reverse=True))
        if listing.problem or set(versions) <= listing.found.keys():
            return Model(desired, Observed(Status(aspired=versions), listing, record))
        listing = scanner.scan(0, {*versions, *listing.found}, recheck=False)
