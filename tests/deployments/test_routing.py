"""Retries, canaries and slow calls, between a real data plane and both ends of both lanes."""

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

from deployments import handle_lane
from deployments.handle_lane import Feeds, HandleLane
from deployments.handle_server import HandleServer
from serving.config.models import BatchingConfig
from serving.config.server import ServerConfig
from serving.config.settings import Listener
from serving.core.calls import Call, Fate, Message, Reply, Turn
from serving.core.record import SHADOW
from serving.core.routes import Address, Experiment, ModelRoutes, ModelSpec, Route, Table
from serving.core.tensors import Signature, TensorSpec
from serving.engine.runner import Runner
from serving.errors import Code, ServingError
from serving.gateway.cold import Cold
from serving.gateway.data_plane import DataPlane
from serving.gateway.log import Log
from serving.gateway.net.exchange import RECEIVED, Exchange
from serving.gateway.pool import Transports
from serving.gateway.scheduler import READS_AT_ONCE
from serving.loaders.base import LoadOptions, Servable
from serving.protocol.tfs.codecs import RestPredict
from serving.transport.lanes import SocketLane
from serving.transport.socket_server import SocketServer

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
        if (options := todo[0].options) and options.turn is Turn.WANTED:
            return done.append(Reply.unanswered(Fate.HAS_TURN))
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


def remote_host(replicas):
    feeds = Feeds("gateway")

    def options(method_name, session_id, stream=False):
        replica = replicas[session_id]
        follow = SimpleNamespace(
            remote=lambda _, key: Stream(replica.follow(Stream(feeds.read(key))))
        )
        return follow if stream else replica

    def open_lane(owner, replica):
        return HandleLane(owner, replica, SimpleNamespace(options=options), feeds)

    return SimpleNamespace(open_lane=open_lane)


def body(signature):
    return memoryview(json.dumps({"signature_name": signature, "inputs": [1]}).encode())


def route(version, *replicas):
    """A replica's name begins with its node's."""
    return Route(str(version), version, "host", tuple(Address(r, r[0], "") for r in replicas))


def data_plane(model, replicas, on_loss=lambda *_: None, **flags):
    listener, host = Listener.of(ServerConfig(models=(), **flags)), remote_host(replicas)
    transports, cold = Transports("gateway", lambda _: host), Cold(listener, None)
    plane = DataPlane(listener, transports, None, Log(False), on_loss, cold)
    plane.apply(Table(1, {"m": model}))
    return plane


def submit(plane, signature, then=None):
    """The reply, as a future that also has the exchange."""
    reply, now = asyncio.Future(), monotonic()
    reply.exchange = Exchange(READS_AT_ONCE, b"", b"", {}, now, RECEIVED, authorized=True)
    sent = RestPredict, ModelSpec("m"), body(signature), b"", now + 20
    plane.submit(reply.exchange, *sent, lambda _, answer: (then or reply.set_result)(answer))
    return reply


def ask_at_once(model, replicas, signatures, **flags):
    async def main():
        plane = data_plane(model, replicas, **flags)
        return await asyncio.gather(*[submit(plane, each) for each in signatures])

    return asyncio.run(main())


def ask(model, replicas, signature):
    return ask_at_once(model, replicas, [signature])[0]


def test_a_lost_call_is_tried_on_another_node():
    replicas = {"a1": Replica(dies=True), "a2": Replica(dies=True), "b1": Replica()}
    assert ask(ModelRoutes({1: route(1, *replicas)}, 1), replicas, "read").code == 0
    assert [each.runs for each in replicas.values()] == [1, 0, 1]


def test_a_lost_call_that_writes_state_is_not():
    replicas = {"a": Replica(dies=True), "b": Replica()}
    reply = ask(ModelRoutes({1: route(1, *replicas)}, 1), replicas, "write")
    assert (reply.code, replicas["b"].runs) == (Code.UNAVAILABLE, 0)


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
            self.put_nowait({reply.index: reply.fate for reply in replies})

    async def main(path):
        SocketServer(path, replica.answer)
        owner = Owner()
        lane = (
            SocketLane(owner, "a", str(path))
            if kind == "socket"
            else remote_host({"a": replica}).open_lane(owner, "a")
        )
        names = enumerate(["read", "slow", "read"])
        lane.send(
            Message("1", [Call("rest/predict", body(name), None, i, 60) for i, name in names])
        )
        assert await owner.get() == {0: Fate.ANSWERED, 2: Fate.GIVEN_BACK}
        replica.gate.set()
        assert await owner.get() == {1: 0}

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        asyncio.run(asyncio.wait_for(main(Path(folder, "s")), 20))


def on_busy_lanes(replicas, script):
    async def main():
        plane = data_plane(ModelRoutes({1: route(1, *replicas)}, 1), replicas)

        async def send(signature="read"):
            return (await submit(plane, signature)).code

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
    monkeypatch.setattr("deployments.handle_server._SILENT_SECONDS", 0.01)

    async def silence():
        yield await asyncio.Future()

    async def main():
        with pytest.raises(TimeoutError):
            await anext(Replica().server.follow(Stream(silence())))

    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_caller_that_leaves_or_raises_costs_the_others_in_its_message_nothing():
    replica, heard = Replica(), []

    async def main():
        plane = data_plane(batched(route(1, "a")), {"a": replica})
        await submit(plane, "read")  # From now on, calls go straight to the queue.
        first = submit(plane, "read")  # The next three wait for it.
        submit(plane, "read", heard.append).exchange.work.cancel()
        submit(plane, "read", lambda _: 1 / 0)
        return await asyncio.gather(first, submit(plane, "read"))

    assert [reply.code for reply in asyncio.run(asyncio.wait_for(main(), 20))] == [0, 0]
    assert (heard, replica.runs) == ([], 4)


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
    reply = ask(ModelRoutes({1: route(1, "a")}, 1, experiment=canary), replicas, "write")
    assert (reply.body, replicas["a"].runs) == (b"An op was cancelled.", 0)


def test_a_reply_arrives_although_the_next_message_cannot_be_sent(monkeypatch):
    only = replace(route(1, "a"), max_concurrency=1)

    async def main():
        plane = data_plane(ModelRoutes({1: only}, 1), {"a": Replica()})
        await submit(plane, "read")
        answered, _ = submit(plane, "read"), submit(plane, "read")
        monkeypatch.setattr(HandleLane, "send", None)
        return await asyncio.wait_for(answered, 5)

    assert asyncio.run(main()).code == 0
