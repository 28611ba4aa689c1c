"""The watcher as a Serve deployment."""

import asyncio
import inspect
import os
from typing import Any

from ray import serve

from deployments import watcher_calls, worker
from deployments.children import Children
from deployments.environment import RUN_FOLDER, node_folder, release
from serving.config.server import ServerConfig
from serving.config.settings import read_settings
from serving.errors import ServingError
from serving.watcher import takeover, watcher

_SLOW_NODE_CHECKS = (
    "This cluster lacks RAY_health_check_period_ms=1000, so Ray takes a minute to replace the "
    "replicas of a frozen node. Calls are routed around them sooner."
)


class Watcher:
    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, admin_token_digest: bytes
    ) -> None:
        self._watcher: watcher.Watcher | None = None
        self._app = serve.get_replica_context().app_name
        self._children = Children(self._app)
        worker.prepare(config.log_format)
        await asyncio.to_thread(self._children.purge_store)
        settings = await asyncio.to_thread(read_settings, config, admin_token_digest)
        state = await asyncio.to_thread(takeover.start, settings, self._children, release())
        notes = list(settings.notes)
        if RUN_FOLDER not in os.environ and "RAY_health_check_period_ms" not in os.environ:
            notes.append(_SLOW_NODE_CHECKS)
        self._watcher = watcher.Watcher(*state, self._children, notes)
        await self._watcher.started()  # Or Serve would, for a moment, show every app as running.
        if RUN_FOLDER in os.environ:
            self._server = await watcher_calls.listen(node_folder(), self.ask)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of `serving.watcher`. An error is returned, or Ray would wrap it."""
        assert self._watcher
        try:
            owner = self._watcher if hasattr(self._watcher, method) else self._watcher.admin
            answer = getattr(owner, method)(*arguments)
            return await answer if inspect.isawaitable(answer) else answer
        except ServingError as error:
            return error

    async def check_health(self) -> None:
        assert self._watcher
        self._watcher.check_health()

    async def __del__(self) -> None:
        """On an update the children stay for the next watcher. On removal they go too."""
        if self._watcher:
            await self._watcher.close()
        own = (await asyncio.to_thread(serve.status)).applications.get(self._app)
        if own is None or own.status == "DELETING":
            await asyncio.to_thread(self._children.remove_all)
