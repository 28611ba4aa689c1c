"""Answers for models that are not loaded: loads one for a call, or describes it from its files."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from serving.config.models import ModelConfig
from serving.core.routes import ModelRoutes, Route, VersionStatus
from serving.errors import Code, ServingError, unusable
from serving.lifecycle import policy, routes
from serving.lifecycle.state import Desired, Model
from serving.loaders.base import find_loader
from serving.sources.base import open_source
from serving.watcher.control import Control
from serving.watcher.preview import preview
from serving.watcher.reloads import is_loading
from serving.watcher.root import Root

_MAX_WAITING = 512
_ROOM_SECONDS = 10.0
_PARALLEL_READS = 2


class Demand:
    def __init__(self, control: Control, root: Root) -> None:
        self._control, self._controller, self._root = control, control.controller, root
        self._waiting = 0
        self._reads = asyncio.Semaphore(_PARALLEL_READS)
        self._for_parts: dict[str, asyncio.Task[None]] = {}

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._waiting >= _MAX_WAITING:
            raise ServingError(Code.UNAVAILABLE, "Too many models are waiting to load. Try again.")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def _config(self, name: str) -> ModelConfig:
        controller = self._controller
        config = await self._root.config(name) if controller.is_from_root(name) else None
        if not (controller.is_from_root(name) and config):
            config = controller.catalog.configured.get(name)
        if not config:
            raise ServingError(Code.NOT_FOUND, f"There is no model {name[:200]}.")
        return config

    def is_awake(self, name: str) -> bool:
        entry = self._controller.entries.get(name)
        return bool(entry and not entry.desired.removed)

    async def _rouse(self, name: str) -> None:
        if not self.is_awake(name):
            config = await self._config(name)
            if not self.is_awake(name):
                self._controller.add(config, self._controller.is_from_root(name), time.time())

    async def wake(self, name: str) -> int:
        """Returns once the model has loaded, with a routing table's number that shows it."""
        controller, started = self._controller, time.time()
        with self._counted():
            await self._rouse(name)
            while not self._has_settled(name, time.time() - started):
                if usage := controller.residency.usage.get(name):
                    usage.used_at = time.time()
                await self._control.next_tick()
                await self._rouse(name)
        return controller.table.serial

    def _has_settled(self, name: str, waited: float) -> bool:
        """Raises if it will not serve."""
        model, residency = self._controller.model(name), self._controller.residency
        if name in residency.held:
            size, budget = residency.size(name), residency.budget()
            if size > budget or (size and waited > _ROOM_SECONDS):
                why = (
                    "more than all"
                    if size > budget
                    else "and others that cannot leave yet hold too much"
                )
                text = f"{name} needs about {size / 1e6:.0f} MB, {why} of --max_loaded_bytes."
                raise ServingError(Code.RESOURCE_EXHAUSTED, text)
        if waited > model.server.load_timeout_seconds:
            raise ServingError(Code.UNAVAILABLE, f"{name} is still loading.")
        if not model.listing.problem and (
            is_loading(model) or self._controller.is_due(name) or not model.listing.folders
        ):
            return False
        if model.serving:
            return True
        problems = [model.listing.problem, *map(model.problem, model.status.aspired)]
        why = next(filter(None, problems), "No version is wanted.")
        raise unusable(f"{name} cannot load: {why}")

    async def wake_parts_forever(self) -> None:
        """Those that a composite waits for."""

        async def rouse(name: str) -> None:
            with suppress(ServingError):
                await self._rouse(name)
            await asyncio.sleep(1)
            del self._for_parts[name]

        while True:
            await self._control.next_tick()
            used = self._controller.parts.used & self._controller.catalog.names
            for name in used - self._for_parts.keys():
                if not self.is_awake(name):
                    self._for_parts[name] = asyncio.create_task(rouse(name))

    async def look(self, name: str) -> Model:
        """What would be served, from the files as they are."""
        settings = self._controller.settings
        with self._counted():
            async with self._reads:
                config = await self._config(name)
                desired = Desired(config, settings.load_options(config), settings.config)
                return await asyncio.to_thread(preview, desired)

    async def describe(self, name: str, signatures: bool) -> ModelRoutes | None:
        """A row like the routing table's. None if only a load can tell the signatures."""
        model = await self.look(name)
        whole = [version for version in model.status.aspired if model.spec(version)]
        if not whole and model.listing.problem:
            raise ServingError(Code.NOT_FOUND, model.listing.problem)
        statuses = [
            VersionStatus(e.version, "AVAILABLE") if e.version in whole else e
            for e in routes.statuses(model)
        ]
        definitions = dict.fromkeys(whole, b"")
        if signatures:
            if not hasattr(find_loader(model.config.model_platform), "signature_defs"):
                return None
            async with self._reads:
                definitions = {v: await asyncio.to_thread(_signature_defs, model, v) for v in whole}
            if not all(definitions.values()):
                return None
        assert model.record
        aspired = policy.aspire(model, model.record, (), time.time())
        return ModelRoutes(
            versions={
                v: Route("", v, None, signature_defs=each) for v, each in definitions.items()
            },
            default=next((v for v in (*aspired.by_policy, *aspired.stand_ins) if v in whole), None),
            labels=policy.label_targets(model),
            statuses=tuple(statuses),
            platform=model.config.model_platform,
        )


def _signature_defs(model: Model, version: int) -> bytes:
    source, folder = open_source(model.config.base_path), model.listing.folders[version]
    loader: Any = find_loader(model.config.model_platform)
    sizes = {name: file.size for name, file in source.files(folder).items()}
    found: bytes = loader.signature_defs(
        sizes, lambda name: source.read(folder, name), model.desired.options
    )
    return found
