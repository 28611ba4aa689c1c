"""A watcher's start: from its forerunner's snapshot, if that one's apps still run."""

import hashlib
import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from pydantic import BaseModel

from serving.config.settings import Settings, read_models
from serving.errors import ServingError, describe, redact
from serving.lifecycle import snapshot
from serving.lifecycle.controller import Controller
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.snapshot import Origin
from serving.watcher.apps import Backend


def digest(sections: Iterable[BaseModel]) -> str:
    """Of what the user wrote, so that another release's defaults do not change it."""
    written = [each.model_dump_json(exclude_unset=True) for each in sections]
    return hashlib.sha256(redact(repr(written)).encode()).hexdigest()


def start(settings: Settings, backend: Backend, release: str) -> tuple[Controller, Origin]:
    """Blocks."""
    config, seen = settings.config, backend.observe()
    # Names never repeat those of an earlier watcher's apps, which may still be ending.
    issued = int(time.time()) % 10**6 * 1000 * bool(seen.apps)
    controller = Controller(settings, Fleet(backend.prefix, release, seen, issued=issued))
    before = None
    if seen.apps and (data := backend.load_snapshot()):
        try:
            controller, before = snapshot.restore(data, settings, controller.fleet, time.time())
        except ValueError as error:
            text = f"Every model loads anew: the last snapshot is unreadable. {describe(error)}"
            controller.journal.say(text, logging.ERROR)
    polled = config.model_config_file * bool(config.model_config_file_poll_wait_seconds)
    origin = Origin(digest([config]), redact(polled))
    try:
        models = read_models(config)
    except ServingError:
        if not before:
            raise
        return controller, before  # The file's poll reports it.
    origin = replace(origin, configured=digest(models))
    if not before:
        origin = replace(origin, paths_at_start=tuple(redact(each.base_path) for each in models))
    # A restart alone changes no model, and a change in a polled file must be read twice.
    elif (
        origin.configured == before.configured
        or origin.flags == before.flags
        or (polled and origin.polled_file == before.polled_file)
    ):
        controller.configure(controller.configs())  # A flag may change which load on demand.
        return controller, replace(before, flags=origin.flags, polled_file=origin.polled_file)
    else:
        origin = replace(origin, paths_at_start=before.paths_at_start)
    controller.configure(models)
    return controller, origin
