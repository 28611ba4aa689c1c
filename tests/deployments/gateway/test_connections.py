"""A gateway's two ports, in this process, in front of a real replica's end of the socket lane."""

import asyncio
import gzip
import select
import socket
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import grpc
import ngh2
import numpy as np
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from deployments.gateway import http1, http2
from deployments.gateway.context import Context
from deployments.gateway.grpc import Grpc
from deployments.gateway.port import Port
from deployments.gateway.rest import Rest
from deployments.gateway.router import Router
from deployments.gateway.targets import Reach
from deployments.replica.sockets import SocketServer
from deployments.watcher import telemetry
from serving.config.server import ServerConfig
from serving.config.settings import Listener
from serving.engine.runner import Runner
from serving.lifecycle.table import Address, ModelRoutes, Route, Table
from serving.loaders.base import LoadOptions, Servable
from serving.protocol import framing, protos, tensor_proto
from serving.protocol.signature import Signature, TensorSpec
from tests.serving.lifecycle.test_versions import world_with
from tests.support.server import Client, grpc_predict, until

PREDICT = "/tensorflow.serving.PredictionService/Predict"


class Gated(Servable):
    """Answers x. The signature `wait` does so only once `gate` is set."""

    def __init__(self):
        spec = TensorSpec(np.dtype("f"))
        self.signatures = dict.fromkeys(
            ("serving_default", "wait"), Signature({"x": spec}, {"y": spec})
        )
        self.gate, self.waiting = threading.Event(), threading.Event()

    def run(self, signature, inputs, outputs):
        if signature == "wait":
            self.waiting.set()
            self.gate.wait()
        return {"y": inputs["x"]}


class Gateway(Client):
    def __init__(self, folder, channel, **flags):
        super().__init__()
        self.model, self.loop = Gated(), uvloop.new_event_loop()
        runner = Runner("m", 1, self.model, LoadOptions())
        SocketServer(folder / "s", lambda message, todo, done: runner.answer(todo, done, None))
        route = Route("i", 1, None, (Address("r", "here", str(folder / "s")),))
        listener = Listener(ServerConfig(models=(), **flags), channel=channel)
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.call(self._open(listener, Table(1, {"m": ModelRoutes({1: route}, 1)}, True))).result()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def counts(self, name, *labels):
        page = self.get("/monitoring/prometheus/metrics").body.decode()
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        named = [s for s in samples if s.name == f":tensorflow:serving:{name}"]
        return {tuple(s.labels[label] for label in labels): s.value for s in named}

    async def _open(self, listener, table):
        router = Router(Reach("here", None, None), listener.config)
        router.apply(table)
        self.context = context = Context(listener, router, None, on_head=False)
        self.grpc, self.rest = (
            Port(socket.create_server(("127.0.0.1", number)), listener.config, 256 << 20)
            for number in (self.port, self.rest_port)
        )
        await self.rest.open(partial(http1.Connection, self.rest, Rest(context)), None)
        connect = partial(http2.Connection, self.grpc, Grpc(context), listener.channel)
        await self.grpc.open(connect, None)


@pytest.fixture
def start():
    started = []

    def start(channel=None, **flags):
        started.append(Gateway(Path(tempfile.mkdtemp(dir=folder)), channel or {}, **flags))
        return started[-1]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield start
        for gateway in started:
            gateway.model.gate.set()
            for port in (gateway.grpc, gateway.rest):
                gateway.call(port.close()).result()
            gateway.loop.call_soon_threadsafe(gateway.loop.stop)
            assert gateway.grpc.reading == gateway.rest.reading == 0


def request(signature="", size=1):
    message = protos.PredictRequest(model_spec={"name": "m", "signature_name": signature})
    message.inputs["x"].MergeFromString(tensor_proto.encode(np.ones(size, "f"), True))
    return message.SerializeToString()


class Peer:
    """An HTTP/2 client that does only what it is told."""

    def __init__(self, gateway):
        self.socket = socket.create_connection(("127.0.0.1", gateway.port), timeout=20)
        self.h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self.h2.initiate_connection()
        self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def begin(self, body, end=True):
        fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": PREDICT}
        fields |= {"content-type": "application/grpc", "grpc-encoding": "gzip"}
        stream = self.h2.send_request([(k.encode(), v.encode()) for k, v in fields.items()])
        self.h2.send_data(stream, body, end_stream=end)
        self.flush()
        return stream

    def events(self, answer=True):
        """Until the server closes the connection."""
        while data := self.socket.recv(1 << 20):
            self.h2.receive_data(data)
            if answer:
                self.flush()
            yield from self.h2.events()

    def status(self):
        for event in self.events():
            if status := dict(getattr(event, "headers", ())).get(b"grpc-status"):
                return int(status)


def test_cancelled_calls_do_not_end_the_others_on_their_connection(start):
    peer = Peer(gateway := start(max_queued_requests=10_000))
    kept = peer.begin(framing.grpc_frame(request("wait")))
    for _ in range(3000):
        peer.h2.reset_stream(peer.begin(framing.grpc_frame(request("wait"))))
    peer.begin(framing.grpc_frame(b"junk"))
    assert peer.status() == 3
    gateway.model.gate.set()
    assert next(e.stream_id for e in peer.events() if type(e) is ngh2.TrailersReceived) == kept


def test_an_old_connection_finishes_its_calls(start):
    gateway = start({"max_connection_age_ms": 100}, shutdown_timeout_seconds=0)
    peer = Peer(gateway)
    peer.begin(framing.grpc_frame(request("wait")))
    next(e for e in peer.events() if type(e) is ngh2.GoAwayReceived and e.last_stream_id == 1)
    gateway.model.gate.set()
    assert peer.status() == 0
    until(lambda: not gateway.grpc.connections)


def test_the_grace_of_an_old_connection_ends(start):
    peer = Peer(start({"max_connection_age_ms": 100, "max_connection_age_grace_ms": 100}))
    peer.begin(framing.grpc_frame(request("wait")))
    assert peer.status() is None


def test_a_large_reply_outlasts_a_shutdown(start):
    gateway = start()
    with gateway.channel() as channel:
        call = channel.unary_unary(PREDICT).future(request("wait", 1_000_000))
        gateway.model.waiting.wait()
        closing = gateway.call(gateway.grpc.close())
        until(lambda: gateway.grpc.closing)
        gateway.model.gate.set()
        assert len(call.result()) > 4_000_000
        closing.result(10)


def test_a_client_that_answers_no_ping_is_dropped(start):
    peer = Peer(start({"keepalive_time_ms": 100, "keepalive_timeout_ms": 100}))
    assert [type(event) for event in peer.events(answer=False)].count(ngh2.PingReceived) == 1


def test_an_idle_connection_is_sent_away(start):
    assert ngh2.GoAwayReceived in map(type, Peer(start({"max_connection_idle_ms": 100})).events())


def test_stalled_requests_and_replies_time_out(start):
    peer = Peer(gateway := start(read_timeout_seconds=0.2))
    peer.begin(b"\0\0\0\1\0half", end=False)
    assert peer.status() == 4
    shaped = {"x": {"dtype": 1, "tensor_shape": {"dim": [{"size": 100_000}]}}}
    message = protos.PredictRequest(model_spec={"name": "m"}, inputs=shaped)
    peer.begin(framing.grpc_frame(message.SerializeToString()))
    assert ngh2.TrailersReceived not in map(type, peer.events(answer=False))
    until(lambda: not gateway.grpc.connections)


def test_message_size_arguments(start):
    gateway = start({"max_receive_message_length": 9000, "max_send_message_length": 2000})
    with gateway.channel() as channel:
        assert grpc_predict(channel, "m", [3.0])[0]["y"] == 3
        for size, text in ((1000, "max_send_message_length"), (3000, "limit of 9000")):
            with pytest.raises(grpc.RpcError, match=f"(?s)RESOURCE_EXHAUSTED.*{text}"):
                grpc_predict(channel, "m", np.ones(size, "f"))


def test_a_compressed_stream(start):
    with start().channel() as channel:
        asks = [reflection_pb2.ServerReflectionRequest(host="a" * 999, list_services="")] * 3
        replies = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(asks), compression=grpc.Compression.Gzip
        )
        assert [len(reply.list_services_response.service) for reply in replies] == [3] * 3


def test_rest_on_the_grpc_port_is_told_where_to_go(start):
    gateway = start()
    gateway.rest_port = gateway.port
    assert b"--rest_api_port" in gateway.get("/v1/models/m").body


@pytest.mark.parametrize("tail", [b"0\r\nA: ", b"1;"], ids=["trailer", "extension"])
def test_a_chunked_request_cannot_grow_outside_its_body(start, tail):
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", start().rest_port), timeout=20) as connection:
        connection.sendall(head + tail + b"a" * 1_000_000)
        assert b"64 KiB" in connection.recv(9999)


HEAD = b"POST /v1/models/m:predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n"


def test_a_body_that_trickles_is_dropped(start):
    gateway = start(read_timeout_seconds=0.2)
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(HEAD % 1000)
        until(lambda: select.select([connection], [], [], 0)[0] or not connection.send(b" "), 10)
    peer = Peer(gateway)
    stream = peer.begin(b"\0\0\0\1\0", end=False)
    until(lambda: gateway.grpc.reading)
    until(lambda: not gateway.grpc.reading or peer.h2.send_data(stream, b" ") or peer.flush(), 10)
    assert peer.status() == 4


def test_uploads_share_a_budget(start):
    gateway, body = start(), gzip.compress(b'{"inputs": [1]}' + b" " * 100_000)
    gateway.rest._max_reading = 1000
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(HEAD % 1000 + bytes(999))
        until(lambda: gateway.rest.reading)
        assert b"Too many uploads" in gateway.predict("m").body
    until(lambda: not gateway.rest.reading)
    reply = gateway.request("POST", "/v1/models/m:predict", body, {"Content-Encoding": "gzip"})
    assert reply.json() == {"outputs": [1]}


def test_probes_fail_before_the_models_are_there_and_at_shutdown(start):
    gateway, ask = start(), health_pb2.HealthCheckRequest()
    router, ready = gateway.context.router, gateway.context.router.table
    with gateway.channel() as channel:
        health = health_pb2_grpc.HealthStub(channel)
        watched = health.Watch(ask, timeout=20)

        def probes():
            codes = next(watched).status, health.Check(ask).status
            return *codes, gateway.get("/readyz").status, gateway.get("/healthz").status

        assert probes() == (1, 1, 200, 200)
        router.table = replace(ready, ready=False)
        assert probes() == (2, 2, 503, 200)
        router.table = ready
        assert probes() == (1, 1, 200, 200)
        gateway.context.stopping = True
        assert probes() == (2, 2, 503, 200)


def test_each_request_is_counted_once(start):
    gateway, url, packed = start(), "/v1/models/m:predict", {"Content-Encoding": "gzip"}
    for name in ("m", "m", "unknown"):
        gateway.predict(name)
    gateway.predict("m", ["text"])
    for body in (gzip.compress(b'{"inputs": [1]}'), b"not gzip"):
        gateway.request("POST", url, body, packed)
    with gateway.channel() as channel:
        predict = channel.unary_unary(PREDICT)
        _, call = predict.with_call(request(), metadata=[("x-request-id", "abc")])
        assert ("x-request-id", "abc") in call.initial_metadata()
        predict(request(), compression=grpc.Compression.Gzip)
        assert predict.future(request("absent")).code().name == "FAILED_PRECONDITION"
        leaving = predict.future(request("wait"))
        gateway.model.waiting.wait()
        leaving.cancel()
    until(lambda: ("CANCELLED",) in gateway.counts("request_count", "status"), 10)
    assert gateway.counts("request_count", "model_name", "status") == {
        ("m", "OK"): 5,
        ("m", "INVALID_ARGUMENT"): 2,
        ("m", "FAILED_PRECONDITION"): 1,
        ("m", "CANCELLED"): 1,
        ("", "NOT_FOUND"): 1,
    }
    by_protocol = gateway.counts("request_latency_count", "API", "entrypoint")
    assert by_protocol == {("predict", "REST"): 3, ("Predict", "GRPC"): 2}


def test_scrapes_of_several_gateways_add_up(start):
    head, other, manager = start(), start(), world_with({1: "good"}).manager

    async def ask_watcher(question, seconds):
        return telemetry.metrics(manager, {}, 0, 0)

    for gateway, calls in ((head, 2), (other, 3)):
        gateway.context.on_head, gateway.context.ask_watcher = gateway is head, ask_watcher
        for _ in range(calls):
            gateway.predict("m")
    for name, expected in (("request_count", [2, 3]), ("model_warmup_latency_count", [1, None])):
        assert [each.counts(name, "status").get(("OK",)) for each in (head, other)] == expected


def test_a_caller_that_leaves_during_unpacking_is_counted(start):
    gateway, head = start(), HEAD.replace(b"Content-", b"Content-Encoding: gzip\r\nContent-")
    body = gzip.compress(b'{"signature_name": "wait", "inputs": [1]}' + b" " * 20_000_000)
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(head % len(body) + body)
    peer, body = Peer(gateway), gzip.compress(request("wait", 5_000_000))
    peer.h2.reset_stream(peer.begin(b"\1" + len(body).to_bytes(4) + body))
    peer.flush()
    expected = {("m", "CANCELLED"): 1, ("", "CANCELLED"): 1, ("m", "OK"): 0}
    until(lambda: gateway.counts("request_count", "model_name", "status") == expected, 10)
    until(lambda: not (gateway.grpc.reading or gateway.rest.reading))
    peer.socket.close()
