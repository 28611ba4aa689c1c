"""The watcher's loops: observe, let the manager decide, remember, publish, act."""

import asyncio
import logging
import pickle
import time
from contextlib import suppress
from dataclasses import replace

import ray

from deployments.watcher import children, handover
from deployments.watcher.children import Child, Children
from deployments.watcher.handover import Handover
from deployments.watcher.housekeeping import Housekeeping
from deployments.watcher.keeper import Keeper
from deployments.watcher.pollers import POLL_DEADLINE_SECONDS, Poller
from deployments.watcher.telemetry import Log, Traffic
from serving.errors import describe
from serving.lifecycle import capacity
from serving.lifecycle.record import Record
from serving.lifecycle.state import Listing, Phase
from serving.lifecycle.table import Table

_TICK_SECONDS = 0.5
# Asking Serve takes a core for some milliseconds. During a load, only a crash is news.
_LOADING_OBSERVE_SECONDS, _QUIET_OBSERVE_SECONDS = 2.0, 10.0
# A gateway outlives its node's last replica by this long, so that a swap does not close it.
_GATEWAY_LINGER_SECONDS = 20.0


class Control:
    def __init__(self, app: str, state: Handover, apps: Children, log: Log) -> None:
        self._app, self._state, self._children, self._log = app, state, apps, log
        self.manager, self._journal, self.traffic = state.manager, state.manager.journal, Traffic()
        self.table: Table = self.manager.table  # Remembered already, so safe to show.
        self.pollers: dict[str, Poller] = {}
        self.keeper = Keeper(self.manager, self.pollers)
        self.head = ray.get_runtime_context().get_node_id()
        self._nodes = {self.head: 0.0}  # When each last held a replica.
        self._loop = asyncio.get_running_loop()
        self._wake, self._act, self._published = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._wanted: dict[str, Child] = {}
        self._remembered: object = None
        self._ticks = 0

    def wake(self) -> None:
        self._wake.set()

    async def next_table(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._published.wait(), seconds)

    def interrupt(self) -> None:
        """End every wait in `next_table`."""
        self._published.set()
        self._published = asyncio.Event()

    async def settled(self) -> None:
        """Wait, briefly, until every gateway routes by the present state."""
        ticks, deadline = self._ticks, time.time() + 5
        while time.time() < deadline:
            if self._ticks < ticks + 2:
                self.wake()
            elif self.manager.fleet.has_table(self.table.serial):
                return
            await asyncio.sleep(0.01)

    def gateway_name(self, node: str) -> str:
        return children.gateway_name(
            self.manager.fleet.prefix, self.manager.settings.listener, node
        )

    async def tick_forever(self) -> None:
        last = 0.0
        while True:
            self._wake.clear()
            now = time.time()
            if now - last > 4 * _TICK_SECONDS:
                self.manager.fleet.renew_leases(now)
            last = now
            await self._tick(now)
            self._ticks += 1
            took = time.time() - now
            await asyncio.sleep(min(0.02 + 3 * took, _TICK_SECONDS))  # Gathers a burst of reports.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_SECONDS)

    async def _tick(self, now: float) -> None:
        manager = self.manager
        if manager.tick(now):
            self.traffic.note_defaults(manager, now)
        self._log.add(self._journal.lines)
        self._journal.lines.clear()
        self._update_pollers(now)
        self.keeper.save_changed()
        wanted, table = self._wanted_apps(now), manager.table
        counts = {name: child.replicas for name, child in wanted.items()}
        shape = table.serial, manager.generation, counts
        if shape != self._remembered:
            # Before anyone acts on it, so that the next watcher knows of whatever was done.
            await asyncio.to_thread(handover.store, self._app, pickle.dumps(self._state))
            self._remembered, self._wanted = shape, wanted
            self._act.set()
        if table is not self.table:
            self.table = table
            self.interrupt()

    def _update_pollers(self, now: float) -> None:
        manager = self.manager
        for name, poller in list(self.pollers.items()):
            model = manager.models.get(name)
            if not model or model.removed or poller.key != (model.config.base_path, model.options):
                self.pollers.pop(name).stop()
            elif (
                now - (poller.polling_since or now) > POLL_DEADLINE_SECONDS
                and not model.listing.problem
            ):
                problem = f"Its storage has not answered for {POLL_DEADLINE_SECONDS:g} s."
                manager.hear_listing(
                    name, poller.key[0], replace(model.listing, problem=problem), None
                )
        for name, model in manager.models.items():
            if not model.removed and name not in self.pollers:
                args = model.config, model.options, manager.settings.config
                self.pollers[name] = Poller(*args, manager.interest(name), self._told)
        for name in (manager.stepped | self._journal.to_scan) & self.pollers.keys():
            poller = self.pollers[name]
            poller.interest = manager.interest(name)
            poller.pace(len(self.pollers))
            if name in self._journal.to_scan:
                poller.poke()
        self._journal.to_scan.clear()

    def _told(self, poller: Poller, listing: Listing, record: Record | None) -> None:
        def hear() -> None:
            if self.pollers.get(poller.name) is poller:
                self.manager.hear_listing(poller.name, poller.key[0], listing, record)
                self.wake()

        self._loop.call_soon_threadsafe(hear)

    def _wanted_apps(self, now: float) -> dict[str, Child]:
        fleet, settings = self.manager.fleet, self.manager.settings
        self._nodes |= dict.fromkeys({self.head, *fleet.nodes_in_use()}, now)
        self._nodes = {
            node: at
            for node, at in self._nodes.items()
            if now - at < _GATEWAY_LINGER_SECONDS and node not in fleet.dead_nodes
        }
        wanted = {
            name: children.host_child(self._app, host, settings)
            for name, host in fleet.hosts.items()
        }
        for node in self._nodes:
            name = self.gateway_name(node)
            wanted[name] = children.gateway_child(
                self._app, name, settings.listener, node, node == self.head
            )
            if name not in fleet.gateways:
                # Gateways with other settings keep the ports until their successor is up.
                older = name.rpartition("-")[0]
                wanted |= {
                    app: children.AS_IT_IS for app in fleet.apps - {name} if app.startswith(older)
                }
        return wanted

    async def act_forever(self) -> None:
        """Apart from the tick, because Serve's controller may be away."""
        manager, housekeeping = self.manager, Housekeeping()
        await self._act.wait()
        while True:
            self._act.clear()
            phases = {
                each.phase for model in manager.models.values() for each in model.instances.values()
            }
            aside = capacity.loads_beside_calls(manager.models.values(), manager.fleet, time.time())
            try:
                await asyncio.to_thread(housekeeping.step_aside, aside)
                await asyncio.to_thread(self._children.deploy, self._wanted)
                seen = await asyncio.to_thread(self._children.observe)
            except Exception as error:
                self._journal.say(f"Serve's controller is away: {describe(error)}", logging.WARNING)
                await asyncio.sleep(2)
                continue
            for name in filter(self._children.is_gateway, seen.crashed):
                self._journal.say(f"{name}: {seen.crashed[name]}", logging.ERROR)
                self._children.start_afresh(name)
            if seen.crashed or seen.apps != manager.fleet.apps:
                self.wake()
            manager.hear_cluster(seen, time.time())
            wait = _LOADING_OBSERVE_SECONDS if phases - {Phase.READY} else _QUIET_OBSERVE_SECONDS
            if seen.apps != self._wanted.keys():
                wait = _TICK_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(self._act.wait(), wait)
