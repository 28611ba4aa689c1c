"""Changes to the list of models: by polling the config file, and by the reload RPC."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from serving.config import model_file, reload_rules
from serving.config.models import ModelConfig
from serving.config.settings import read_models
from serving.errors import Code, ServingError
from serving.lifecycle.state import Model
from serving.watcher.control import Control
from serving.watcher.takeover import digest

_LISTING_SECONDS = 45.0


class Reloads:
    def __init__(self, control: Control) -> None:
        self._control, self._controller, self._settled = (
            control,
            control.controller,
            control.settled,
        )
        self._journal = control.controller.journal
        self._one_at_a_time = asyncio.Lock()
        self.problem = ""
        self.rejected = 0

    async def poll_file(self) -> None:
        config, last = self._controller.settings.config, None
        while config.model_config_file and config.model_config_file_poll_wait_seconds:
            await asyncio.sleep(config.model_config_file_poll_wait_seconds)
            try:
                before, last = last, None
                last = await asyncio.to_thread(read_models, config)
                async with self._one_at_a_time:
                    await self._apply_read(last, last == before)
                self.problem = ""
            except ServingError as error:
                if self.problem != (problem := f"The config was not applied: {error}"):
                    self.problem, self.rejected = problem, self.rejected + 1
                    self._journal.say(problem, logging.ERROR)

    async def _apply_read(self, models: tuple[ModelConfig, ...], read_twice: bool) -> None:
        current = self._controller.configs()
        same = {model.name: model for model in models} == {model.name: model for model in current}
        # A file caught half-written may still parse.
        if not same and (read_twice or model_file.only_adds(current, models)):
            self._controller.configure(models)
            self._control.origin = replace(self._control.origin, configured=digest(models))
            self._journal.say("Applied the config file.")
            await self._settled()

    async def push(self, models: Sequence[ModelConfig], trusted: bool) -> None:
        """New models load first, unseen. The rest applies only if they all do."""
        async with self._one_at_a_time:
            controller, current = self._controller, self._controller.configs()
            try:
                models = model_file.keep_own_settings(current, models)
                if not trusted:
                    roots = controller.settings.config.reload_roots
                    reload_rules.check_paths(
                        models, current, self._control.origin.paths_at_start, roots
                    )
                controller.check(models)
                names = {model.name for model in current}
                lazy = controller.settings.config.loads_on_demand
                # One that the root serves already must not be hidden meanwhile.
                new = [
                    m
                    for m in models
                    if m.name not in names
                    and not lazy(m)
                    and m.name not in controller.catalog.in_root
                ]
                controller.configure(current, hidden=new)
                await self._wait_for([model.name for model in new])
            except BaseException as error:
                controller.configure(current)
                self.rejected += 1
                self._journal.say(f"A reload was refused: {error}", logging.ERROR)
                await self._settled()
                raise
            controller.configure(models)
            self._journal.say("Applied a reload.")
            await self._settled()

    async def _wait_for(self, names: list[str]) -> None:
        clock, controller = asyncio.get_running_loop().time, self._controller
        started, patience = clock(), controller.settings.config.load_timeout_seconds
        await self._settled()
        while names := [name for name in names if not _is_loaded(controller.model(name))]:
            if any(map(self._failure, names)):
                await self._settled()  # The next plan may fall back to an older version.
            for name in names:
                entry = controller.entries[name]
                late = clock() - started > (patience if entry.listing.folders else _LISTING_SECONDS)
                timed_out = " ".join(["it timed out.", *entry.warnings]) if late else ""
                if why := self._failure(name) or timed_out:
                    raise ServingError(Code.UNKNOWN, f"{name} did not load: {why}")
            await asyncio.sleep(0.05)

    def _failure(self, name: str) -> str:
        """Why waiting longer would not help."""
        model = self._controller.model(name)
        if model.listing.problem or model.serving or is_loading(model):
            return model.listing.problem
        problems = [model.problem(version) for version in model.status.aspired]
        return " ".join(problems or self._controller.entries[name].warnings)


def is_loading(model: Model) -> bool:
    return any(v not in model.serving and not model.problem(v) for v in model.status.aspired)


def _is_loaded(model: Model) -> bool:
    return bool(model.serving) and not is_loading(model)
