"""One version's replicas as a gateway sees them: which one gets the next message, on which lane."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from serving.core.calls import PATIENCE_SECONDS
from serving.core.reports import Stuck
from serving.core.routes import Address, Route
from serving.transport.lanes import Lane, Owner, SocketLane

# Two threads only fight over the GIL when calls take less than this.
_TINY_SECONDS = 0.0001
# One batch runs on the GPU while the next are decoded and copied. More would only be smaller.
_GPU_LANES = 3
_DOWN_SECONDS = 1.0
_SUSPECT_SECONDS = 15.0
_IDLE_SECONDS = 30.0
_LONG_STUCK_SECONDS = 300.0


class RemoteHost(Protocol):
    """A host's replicas on any node."""

    def open_lane(self, owner: Owner, replica: str) -> Lane: ...

    async def locate(self, instance: str) -> Address | None:
        """Any replica that holds an instance."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Transports:
    """How this gateway reaches replicas."""

    node: str | None  # Those on this one are reached by their sockets.
    connect: Callable[[str], RemoteHost]  # By the host's name.


@dataclass(eq=False)
class Target:
    address: Address
    local: bool
    idle: list[Lane] = field(default_factory=list)
    busy: list[Lane] = field(default_factory=list)
    down_until: float = 0.0


class Pool:
    def __init__(self, owner: Owner, transports: Transports) -> None:
        self._owner, self._transports = owner, transports
        self.by_name: dict[str, Target] = {}
        self._order: list[Target] = []
        self._route = Route("", 0, None)
        self._host: RemoteHost | None = None
        self._locating: asyncio.Task[None] | None = None

    def update(self, route: Route) -> None:
        if route.host != self._route.host:
            self.close()
        listed = {address.replica for address in route.replicas}
        before, self._route = {address.replica for address in self._route.replicas}, route
        for address in route.replicas:
            self._add(address)
        for name in before - listed:
            if target := self.by_name.pop(name, None):
                self._drop(target)
        self._order = list(self.by_name.values())

    def _add(self, address: Address) -> None:
        target = self.by_name.setdefault(
            address.replica, Target(address, address.node == self._transports.node)
        )
        target.address = address
        if address.leaving:
            self._close_idle(target, float("inf"))

    def _drop(self, target: Target) -> None:
        self._close_idle(target, float("inf"))
        for lane in list(target.busy):
            self._owner.lost(lane)

    def _remote(self) -> RemoteHost:
        self._host = self._host or self._transports.connect(self._route.host or "")
        return self._host

    def take(self, now: float, seconds_per_call: float, replica: str = "") -> Lane | None:
        """A free lane to `replica`, or to the least busy one; of equals, one on this node."""
        best = None
        for target in [self.by_name[replica]] if replica else self._order:
            if target.down_until > now or (target.address.leaving and not replica):
                continue
            if target.busy and not self._has_room(target, now, seconds_per_call):
                continue
            if not best or (len(target.busy), best.local) < (len(best.busy), target.local):
                best = target
        if best is None:
            return None
        try:
            lane = best.idle.pop() if best.idle else self._open(best)
        except OSError:
            best.down_until = now + _DOWN_SECONDS
            return self.take(now, seconds_per_call, replica)
        best.busy.append(lane)
        # A handle call is dear. On a socket, more would make the two ends take turns, not overlap.
        lane.most_calls = 32 if best.local and not self._route.on_gpu else 256
        if len(self._order) > 1:
            self._order.remove(best)
            self._order.append(best)
        return lane

    def _has_room(self, target: Target, now: float, seconds_per_call: float) -> bool:
        cpus, batching = target.address.cpus, self._route.batching
        if len(target.busy) >= self._most_lanes(target):
            return False
        width = (batching and batching.threads) or max(cpus, 2)
        if self._route.on_gpu and self._route.automatic:
            width = min(width, _GPU_LANES)
        elif seconds_per_call > PATIENCE_SECONDS and not batching:
            return True
        elif seconds_per_call < _TINY_SECONDS and not batching:
            width = 1 if target.local else 2
        # A message that is out for longer than its calls should take no longer holds up the rest.
        late = now - PATIENCE_SECONDS
        timely = [e.sent_at + 2 * seconds_per_call * len(e.waiting) > late for e in target.busy]
        return sum(timely) < width

    def _most_lanes(self, target: Target) -> int:
        return self._route.max_concurrency or max(16, 4 * target.address.cpus)

    def weigh(self, stuck: list[Lane], now: float) -> Stuck:
        """One run that has gone on for minutes counts as half of a replica."""
        if not stuck:
            return Stuck()
        shares = [sum(e in stuck for e in t.busy) / self._most_lanes(t) for t in self._order]
        long = any(now - lane.abandoned_at > _LONG_STUCK_SECONDS for lane in stuck)
        return Stuck(max(*shares, 0.5 * long), len(stuck))

    def _open(self, target: Target) -> Lane:
        address = target.address
        if target.local:
            return SocketLane(self._owner, address.replica, address.socket)
        return self._remote().open_lane(self._owner, address.replica)

    def release(self, lane: Lane) -> None:
        target = self.by_name[lane.replica]
        target.busy.remove(lane)
        if target.address.leaving:
            lane.close()
        else:
            target.idle.append(lane)

    def discard(self, lane: Lane, now: float) -> None:
        lane.close()
        if target := self.by_name.get(lane.replica):
            self.mark_down(lane, now)
            # A call gets one more try, and it may be the whole node that has gone.
            beside = [each for each in self._order if each.address.node == target.address.node]
            if not target.local and len(beside) < len(self._order):
                for each in beside:
                    each.down_until = max(each.down_until, now + _DOWN_SECONDS)
            if not target.local:
                # A handle cannot tell a dead replica before sending. `search` ends this sooner.
                target.down_until = now + _SUSPECT_SECONDS
            with suppress(ValueError):
                (target.busy if lane in target.busy else target.idle).remove(lane)

    def mark_down(self, lane: Lane, now: float) -> None:
        self.by_name[lane.replica].down_until = now + _DOWN_SECONDS

    def busy_lanes(self) -> list[Lane]:
        return [lane for target in self._order for lane in target.busy]

    def is_up(self, replica: str, now: float) -> bool:
        return replica in self.by_name and self.by_name[replica].down_until <= now

    def any_up(self, now: float) -> bool:
        return any(t.down_until <= now and not t.address.leaving for t in self._order)

    def search(self) -> None:
        """Ask the host for a replica: the watcher, who would name one, may be away."""
        if self._route.host and (not self._locating or self._locating.done()):
            self._locating = asyncio.create_task(self._locate())

    async def _locate(self) -> None:
        with suppress(Exception):
            call = self._remote().locate(self._route.instance)
            if address := await asyncio.wait_for(call, 5):
                self._add(address)
                self.by_name[address.replica].down_until = 0.0
                self._order = list(self.by_name.values())
        await asyncio.sleep(0.2)

    def close_idle(self, now: float) -> None:
        for target in self._order:
            self._close_idle(target, now - _IDLE_SECONDS)

    def _close_idle(self, target: Target, before: float) -> None:
        for lane in [lane for lane in target.idle if lane.sent_at < before]:
            target.idle.remove(lane)
            lane.close()

    def close(self) -> None:
        targets, self.by_name, self._order = self._order, {}, []
        for target in targets:
            self._drop(target)
        if self._locating:
            self._locating.cancel()
        if self._host:
            self._locating = asyncio.create_task(self._host.close())
        self._host = None
