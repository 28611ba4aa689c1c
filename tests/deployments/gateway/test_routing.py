"""Retries, canaries and slow calls, between a real router and both ends of both lanes."""

import asyncio
import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import monotonic
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.gateway import handle_lane
from deployments.gateway.handle_lane import Feeds, HandleLane
from deployments.gateway.lanes import SocketLane
from deployments.gateway.router import Router
from deployments.gateway.targets import Reach
from deployments.replica.handles import HandleServer
from deployments.replica.sockets import SocketServer
from serving.config.models import BatchingConfig
from serving.config.server import ServerConfig
from serving.engine.runner import Runner
from serving.errors import Code, ServingError
from serving.lifecycle.record import SHADOW
from serving.lifecycle.table import Address, Experiment, ModelRoutes, Route, Table
from serving.loaders.base import LoadOptions, Servable
from serving.protocol.addressing import ModelSpec
from serving.protocol.messages import ABANDONED, NOT_RUN, Call, Message, Method
from serving.protocol.signature import Signature, TensorSpec

SIDES = [{"x": TensorSpec(np.dtype("f"))}] * 2


class Replica(Servable):
    """Stands in for Serve too. One that `dies` does so after it has run a call."""

    signatures = {
        "read": Signature(*SIDES),
        "slow": Signature(*SIDES),
        "fatal": Signature(*SIDES),
        "write": Signature(*SIDES, writes_state=True),
    }

    def __init__(self, dies=False):
        self.dies, self.runs, self.gate = dies, 0, threading.Event()
        self.calls_back, self.fed, self.following = True, 0, 0
        self.runner = Runner("m", 1, self, LoadOptions())
        self.server = HandleServer(self.answer, ThreadPoolExecutor())

    def run(self, signature, inputs, outputs):
        self.runs += 1
        self.dies |= signature == "fatal"
        assert signature != "slow" or self.gate.wait(20)
        return inputs

    def answer(self, message, todo, done):
        self.runner.answer(todo, done, None)

    async def remote(self, request):
        reply = await self.server.run(request)
        if self.dies:
            raise ConnectionError
        return reply

    async def follow(self, feed):
        self.following += 1
        try:
            await asyncio.sleep(0 if self.calls_back else 60)
            async for replies in self.server.follow(feed):
                if self.dies:
                    raise ConnectionError
                self.fed += 1
                yield replies
        finally:
            self.following -= 1


class Stream:
    def __init__(self, items):
        self.items, self.cancel = items, lambda: None

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self.items)


def reach(replicas):
    feeds = Feeds("gateway")

    def options(method_name, session_id, stream=False):
        replica = replicas[session_id]
        follow = SimpleNamespace(
            remote=lambda _, key: Stream(replica.follow(Stream(feeds.read(key))))
        )
        return follow if stream else replica

    return Reach("gateway", lambda _: SimpleNamespace(options=options), feeds)


def call(signature, index=0):
    body = json.dumps({"signature_name": signature, "inputs": [1]}).encode()
    return Call(index, Method.REST_PREDICT, 0, 60.0, memoryview(body))


def route(version, *replicas):
    """A replica's name begins with its node's."""
    return Route(str(version), version, "host", tuple(Address(r, r[0], "") for r in replicas))


def submit(router, signature):
    reply, now = asyncio.Future(), monotonic()
    router.submit(ModelSpec("m"), call(signature), b"", now, now + 20, reply.set_result)
    return reply


def ask(model, replicas, signature):
    async def main():
        router = Router(reach(replicas), ServerConfig(models=()))
        router.apply(Table(1, {"m": model}))
        sent = ModelSpec("m"), call(signature), b"", monotonic() + 20
        return await router.recover(*sent, await router.attempt(*sent))

    return asyncio.run(main())


def test_a_lost_call_is_tried_on_another_node():
    replicas = {"a1": Replica(dies=True), "a2": Replica(dies=True), "b1": Replica()}
    assert ask(ModelRoutes({1: route(1, *replicas)}, 1), replicas, "read").code == 0
    assert [each.runs for each in replicas.values()] == [1, 0, 1]


def test_a_lost_call_that_writes_state_is_not():
    replicas = {"a": Replica(dies=True), "b": Replica()}
    with pytest.raises(ServingError) as caught:
        ask(ModelRoutes({1: route(1, *replicas)}, 1), replicas, "write")
    assert (caught.value.code, replicas["b"].runs) == (Code.UNAVAILABLE, 0)


@pytest.mark.parametrize("candidates", [(), ("b", "c")], ids=["absent", "dying"])
def test_the_serving_version_answers_for_a_canary_that_cannot(candidates):
    replicas = {"a": Replica(), "b": Replica(dies=True), "c": Replica(dies=True)}
    canary = Experiment(route(2, *candidates), SHADOW + 1, share=1)
    reply = ask(ModelRoutes({1: route(1, "a")}, 1, experiment=canary), replicas, "read")
    assert (reply.code, reply.version) == (0, 1)


@pytest.mark.parametrize("kind", ["socket", "handle"])
def test_a_slow_call_lets_the_others_in_its_message_go(kind):
    replica = Replica()

    class Owner(asyncio.Queue):
        def answered(self, lane, replies):
            self.put_nowait({reply.index: reply.code for reply in replies})

    async def main(path):
        SocketServer(path, replica.answer)
        owner = Owner()
        local, remote = kind == "socket", reach({"a": replica})
        lane = (
            SocketLane(owner, "a", str(path))
            if local
            else HandleLane(owner, "a", remote.connect(""), remote.feeds)
        )
        lane.send(Message("1", [call(name, i) for i, name in enumerate(["read", "slow", "read"])]))
        assert await owner.get() == {0: 0, 2: NOT_RUN}
        replica.gate.set()
        assert await owner.get() == {1: 0}

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        asyncio.run(asyncio.wait_for(main(Path(folder, "s")), 20))


def on_busy_lanes(replicas, script):
    async def main():
        router = Router(reach(replicas), ServerConfig(models=()))
        router.apply(Table(1, {"m": ModelRoutes({1: route(1, *replicas)}, 1)}))

        async def send(signature="read"):
            return (await submit(router, signature)).code

        await script(send)

    asyncio.run(asyncio.wait_for(main(), 20))


@pytest.mark.parametrize("calls_back", [True, False])
def test_a_busy_lane_is_fed_if_it_can_be_and_leaves_no_call_open(calls_back, monkeypatch):
    monkeypatch.setattr(handle_lane, "_FEED_SECONDS", 0.05)
    replica = Replica()
    replica.calls_back = calls_back

    async def script(send):
        assert {await send() for _ in range(2000)} == {0}
        while replica.following:
            await asyncio.sleep(0.01)

    on_busy_lanes({"a": replica}, script)
    assert (replica.runs, replica.fed > 0) == (2000, calls_back)


@pytest.mark.parametrize(("signature", "code"), [("read", 0), ("write", Code.UNAVAILABLE)])
def test_a_message_that_is_lost_on_a_feed_is_treated_like_any_other(signature, code):
    a, b = Replica(), Replica()

    async def script(send):
        while not (a.fed and b.fed):
            await send()
        a.dies, runs = True, a.runs
        assert {await send(signature) for _ in range(2)} == {0, code}
        assert a.runs == runs + 1

    on_busy_lanes({"a": a, "b": b}, script)


def test_a_replica_gives_up_a_silent_feed(monkeypatch):
    monkeypatch.setattr("deployments.replica.handles._SILENT_SECONDS", 0.01)

    async def silence():
        yield await asyncio.Future()

    async def main():
        with pytest.raises(TimeoutError):
            await anext(Replica().server.follow(Stream(silence())))

    asyncio.run(asyncio.wait_for(main(), 20))


def ask_at_once(model, replicas, signatures, **flags):
    async def main():
        router = Router(reach(replicas), ServerConfig(models=(), **flags))
        router.apply(Table(1, {"m": model}))
        return await asyncio.gather(*[submit(router, each) for each in signatures])

    return asyncio.run(main())


def test_a_caller_that_leaves_or_raises_costs_the_others_in_its_message_nothing():
    replica, heard = Replica(), []

    async def main():
        router = Router(reach({"a": replica}), ServerConfig(models=()))
        router.apply(Table(1, {"m": batched(route(1, "a"))}))
        await submit(router, "read")  # From now on, calls go straight to the queue.
        now, first = monotonic(), submit(router, "read")  # The next three wait for it.
        router.submit(ModelSpec("m"), call("read"), b"", now, now + 20, heard.append).cancel()
        router.submit(ModelSpec("m"), call("read"), b"", now, now + 20, lambda _: 1 / 0)
        return await asyncio.gather(first, submit(router, "read"))

    assert [reply.code for reply in asyncio.run(asyncio.wait_for(main(), 20))] == [0, 0]
    assert ([reply.code for reply in heard], replica.runs) == ([ABANDONED], 4)


def batched(route, **settings):
    return ModelRoutes({1: replace(route, batching=BatchingConfig(**settings).settings())}, 1)


def test_a_call_that_kills_its_replica_takes_its_batch_along_only_once():
    replicas = {name: Replica() for name in "abcdef"}
    replies = ask_at_once(batched(route(1, *replicas)), replicas, ["read", "read", "fatal", "read"])
    assert [reply.code for reply in replies] == [0, 0, Code.UNAVAILABLE, 0]


@pytest.mark.parametrize(
    ("flags", "batching", "limit"),
    [
        ({"max_queued_bytes": 100}, {}, b"--max_queued_bytes"),
        ({}, {"max_batch_size": 2, "max_enqueued_batches": 1}, b"max_enqueued_batches"),
    ],
)
def test_a_full_queue_names_its_limit(flags, batching, limit):
    model = batched(route(1, "a"), **batching)
    replies = ask_at_once(model, {"a": Replica()}, ["read"] * 5, **flags)
    assert [reply.code for reply in replies] == [0, 0, 0, Code.UNAVAILABLE, Code.UNAVAILABLE]
    assert limit in replies[-1].body


def test_a_canary_that_wrote_state_and_failed_is_not_run_again():
    class Cancelled(Replica):
        def run(self, *_):
            raise ServingError(Code.CANCELLED, "An op was cancelled.")

    replicas = {"a": Replica(), "b": Cancelled()}
    canary = Experiment(route(2, "b"), SHADOW + 1, share=1)
    with pytest.raises(ServingError, match="An op was cancelled"):
        ask(ModelRoutes({1: route(1, "a")}, 1, experiment=canary), replicas, "write")
    assert replicas["a"].runs == 0


def test_a_reply_arrives_although_the_next_message_cannot_be_sent(monkeypatch):
    only = replace(route(1, "a"), max_concurrency=1)

    async def main():
        router = Router(reach({"a": Replica()}), ServerConfig(models=()))
        router.apply(Table(1, {"m": ModelRoutes({1: only}, 1)}))
        await submit(router, "read")
        answered, _ = submit(router, "read"), submit(router, "read")
        monkeypatch.setattr(HandleLane, "send", None)
        return await asyncio.wait_for(answered, 5)

    assert asyncio.run(main()).code == 0
