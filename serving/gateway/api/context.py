"""What the edges of a gateway share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from serving.config.settings import Listener
from serving.gateway.auth import Guard
from serving.gateway.data_plane import DataPlane
from serving.gateway.log import Log
from serving.gateway.net.clients import Clients
from serving.gateway.siblings import Siblings


@dataclass
class Context:
    listener: Listener
    guard: Guard
    plane: DataPlane
    clients: Clients
    log: Log
    ask_watcher: Callable[..., Awaitable[Any]]  # A method's name, then its arguments.
    siblings: Siblings
    has_watcher_metrics: bool = True  # One node adds them to its own.

    def is_ready(self) -> bool:
        return self.plane.table.ready and not self.clients.closing
