"""Follows --model_root: finds and drops models, and reads their settings."""

import asyncio
import logging
from collections import deque
from dataclasses import replace
from typing import Any

from serving.config.models import ModelConfig
from serving.config.settings import read_defaults
from serving.errors import ServingError, describe, redact
from serving.lifecycle.controller import Controller
from serving.sources import root
from serving.storage import local_path
from serving.watcher.pollers import REMOTE_POLL_SECONDS

_NAMES_A_SECOND = 2000  # A larger root on disk is listed less often.
_REREAD_AT_ONCE, _READ_TOGETHER = 50, 16


class Root:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._config = controller, controller.settings.config
        self._has_read_defaults = False
        self._missing: frozenset[str] = frozenset()  # At the last listing.
        self._unread: set[str] = set(controller.catalog.in_root)
        self._rota: deque[str] = deque()
        self._reading: asyncio.Task[None] | None = None
        self.problem = ""
        self.problems: dict[str, str] = {}  # By model.

    @property
    def _defaults(self) -> dict[str, Any] | None:
        return self._controller.catalog.defaults

    async def follow(self) -> None:
        config, controller = self._config, self._controller
        while config.model_root:
            await self._list()
            if not self._reading or self._reading.done():
                self._reading = asyncio.create_task(self._read_some())
            on_disk = max(1.0, len(controller.catalog.in_root) / _NAMES_A_SECOND)
            usual = on_disk if local_path(config.model_root) else REMOTE_POLL_SECONDS
            asked = config.file_system_poll_wait_seconds
            if asked is not None and asked <= 0 and not self.problem:
                return await self._reading
            await asyncio.sleep(asked if asked and asked > 0 else usual)

    def stop(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _list(self) -> None:
        """A model is dropped when two listings in a row lack it, and have others."""
        controller, shown = self._controller, redact(self._config.model_root)
        catalog = controller.catalog
        try:
            await self._read_defaults()
            names = await asyncio.to_thread(root.model_names, self._config.model_root)
            problem = "" if names else f"{shown} has no models. Publish one to {shown}/NAME."
        except Exception as error:  # Each store has its own.
            problem = f"Cannot read --model_root={shown}: {describe(error)}"
        else:
            missing = catalog.in_root - names if names else frozenset()
            kept, self._missing = catalog.in_root - (missing & self._missing), missing
            self._unread |= names - catalog.in_root
            # Until their settings are read, it is not known which are to load now.
            is_read = catalog.root_is_read or self._config.load_on_demand
            if (kept | names, is_read) != (catalog.in_root, catalog.root_is_read):
                controller.know(
                    replace(controller.catalog, in_root=kept | names, root_is_read=is_read)
                )
        if problem and problem != self.problem:
            controller.journal.say(problem, logging.WARNING)
        self.problem = problem

    async def _read_defaults(self) -> dict[str, Any]:
        """A config file that is damaged leaves them as they were. Its own poll reports that."""
        if not self._has_read_defaults or self._config.model_config_file_poll_wait_seconds:
            try:
                defaults = await asyncio.to_thread(read_defaults, self._config)
            except ServingError:
                if self._defaults is None:
                    raise
            else:
                self._has_read_defaults, catalog = True, self._controller.catalog
                if defaults != catalog.defaults:
                    self._unread |= catalog.in_root
                    self._controller.know(replace(catalog, defaults=defaults))
        assert self._defaults is not None
        return self._defaults

    async def _read_some(self) -> None:
        """The settings of each new model, and again those of some that are loaded or faulty."""
        controller = self._controller
        if self._defaults is None:
            return
        if not self._rota:
            self._rota += [n for n, e in controller.entries.items() if e.from_root] + list(
                self.problems
            )
        self._unread |= {self._rota.popleft() for _ in range(min(len(self._rota), _REREAD_AT_ONCE))}
        while self._unread:
            names = [self._unread.pop() for _ in range(min(len(self._unread), _READ_TOGETHER))]
            if local_path(self._config.model_root):
                found = await asyncio.to_thread(lambda each: list(map(self._read, each)), names)
            else:
                found = await asyncio.gather(
                    *[asyncio.to_thread(self._read, each) for each in names]
                )
            for name, config in zip(names, found, strict=True):
                self._apply(name, config)
        self.problems = {
            n: text for n, text in self.problems.items() if n in controller.catalog.in_root
        }
        if not controller.catalog.root_is_read and not self.problem.startswith("Cannot"):
            controller.know(replace(controller.catalog, root_is_read=True))

    async def reread(self, name: str) -> None:
        if self._defaults is not None:
            self._apply(name, await asyncio.to_thread(self._read, name))

    def _read(self, name: str) -> ModelConfig | ServingError:
        try:
            config = root.read_config(self._config, name, self._defaults or {}, platform=False)
            if self._config.loads_on_demand(config) and name not in self._controller.entries:
                return config
            return root.read_config(self._config, name, self._defaults or {})
        except ServingError as error:
            return error

    def _apply(self, name: str, config: ModelConfig | ServingError) -> None:
        controller = self._controller
        if not controller.is_from_root(name):
            self.problems.pop(name, None)
        elif isinstance(config, ServingError):
            if self.problems.get(name) != config.message:
                controller.journal.say_of_model(name, config.message, logging.ERROR)
            self.problems[name] = config.message
        else:
            self.problems.pop(name, None)
            awake = name in controller.entries and not controller.entries[name].desired.removed
            # One that woke meanwhile was read without its platform.
            if (
                "model_platform" in config.model_fields_set and awake
            ) or not self._config.loads_on_demand(config):
                controller.add(config, from_root=True)

    async def config(self, name: str) -> ModelConfig:
        defaults = self._defaults if self._has_read_defaults else await self._read_defaults()
        return await asyncio.to_thread(root.read_config, self._config, name, defaults or {})
