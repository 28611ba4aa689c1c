"""A gateway as a Serve deployment. It opens its own ports."""

import gc
from collections.abc import AsyncIterator
from functools import partial

import ray

from deployments import worker
from deployments.environment import gateway_sockets
from deployments.handle_lane import Feeds, HandleHost
from serving import memory
from serving.config.settings import Listener
from serving.core.reports import unpack
from serving.errors import ServingError
from serving.gateway import gateway
from serving.gateway.api import python
from serving.gateway.pool import Transports


class Gateway:
    async def __init__(  # type: ignore[misc]
        self, watcher_app: str, name: str, packed: bytes, on_head: bool
    ) -> None:
        worker.prepare()
        listener, node = unpack(Listener, packed), ray.get_runtime_context().get_node_id()
        self._feeds = Feeds(name)
        transports = Transports(
            node if listener.local_lane else None, partial(HandleHost, self._feeds)
        )
        offers = gateway_sockets(watcher_app, node)
        watcher = worker.watcher_client(watcher_app)
        self._gateway = gateway.Gateway(name, listener, transports, watcher, offers, on_head)
        memory.keep_buffers()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)  # Calls make many short-lived objects, and few cycles.
        # Until then Serve shows it as deploying, and KubeRay sends this cluster no traffic.
        await self._gateway.started()

    async def predict(self, request: bytes, seconds: float) -> bytes | ServingError:
        """For other programs on the cluster: see deployments.client."""
        reply = await python.predict(self._gateway.plane, request, seconds)
        return reply.error() if reply.code else reply.body

    async def feed(self, key: str) -> AsyncIterator[bytes]:
        """For a replica that a handle lane has invited."""
        async for message in self._feeds.read(key):
            yield message

    async def check_health(self) -> None:
        self._gateway.check_health()

    async def __del__(self) -> None:
        await self._gateway.stop()
