"""Changes to the list of models: by polling the config file, and by the reload RPC."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from deployments.watcher.handover import Handover
from serving.config import model_file, reload_rules
from serving.config.models import ModelConfig
from serving.config.settings import read_models
from serving.errors import Code, ServingError
from serving.lifecycle.state import Model

_LISTING_SECONDS = 45.0


class Reloads:
    def __init__(self, state: Handover, settled: Callable[[], Awaitable[None]]) -> None:
        """`settled` returns when the gateways route by the present state."""
        self._state, self._manager, self._settled = state, state.manager, settled
        self._journal = state.manager.journal
        self._one_at_a_time = asyncio.Lock()
        self.problem = ""
        self.rejected = 0

    async def poll_file(self) -> None:
        config, last = self._manager.settings.config, None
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
        current = self._manager.configs()
        same = {model.name: model for model in models} == {model.name: model for model in current}
        # A file caught half-written may still parse.
        if not same and (read_twice or model_file.only_adds(current, models)):
            self._manager.configure(models)
            self._state.configured = models
            self._journal.say("Applied the config file.")
            await self._settled()

    async def push(self, models: Sequence[ModelConfig], trusted: bool) -> None:
        """New models load first, unseen. The rest applies only if they all do."""
        async with self._one_at_a_time:
            manager, current = self._manager, self._manager.configs()
            try:
                models = model_file.keep_own_settings(current, models)
                if not trusted:
                    roots = manager.settings.config.reload_roots
                    reload_rules.check_paths(models, current, self._state.paths_at_start, roots)
                manager.check(models)
                names = {model.name for model in current}
                new = [model for model in models if model.name not in names]
                manager.configure(current, on_trial=new)
                await self._wait_for([manager.models[model.name] for model in new])
            except BaseException as error:
                manager.configure(current)
                self.rejected += 1
                self._journal.say(f"A reload was refused: {error}", logging.ERROR)
                await self._settled()
                raise
            manager.configure(models)
            self._journal.say("Applied a reload.")
            await self._settled()

    async def _wait_for(self, models: list[Model]) -> None:
        clock = asyncio.get_running_loop().time
        started, patience = clock(), self._manager.settings.config.load_timeout_seconds
        await self._settled()
        while waiting := [model for model in models if not model.serving or _is_loading(model)]:
            if any(map(_failure, waiting)):
                await self._settled()  # The next plan may fall back to an older version.
            for model in waiting:
                late = clock() - started > (patience if model.listing.folders else _LISTING_SECONDS)
                timed_out = " ".join(["it timed out.", *model.warnings]) if late else ""
                if why := _failure(model) or timed_out:
                    raise ServingError(Code.UNKNOWN, f"{model.config.name} did not load: {why}")
            await asyncio.sleep(0.05)


def _is_loading(model: Model) -> bool:
    return any(
        version not in model.serving and not model.problem(version) for version in model.aspired
    )


def _failure(model: Model) -> str:
    """Why waiting longer would not help."""
    if model.listing.problem:
        return model.listing.problem
    if model.serving or _is_loading(model):
        return ""
    return " ".join([model.problem(version) for version in model.aspired] or model.warnings)
