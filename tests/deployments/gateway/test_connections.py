"""A gateway's two ports, in this process, in front of a real replica's end of the socket lane."""

import asyncio
import socket
import tempfile
import threading
from functools import partial
from pathlib import Path

import grpc
import ngh2
import numpy as np
import pytest
import uvloop
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from deployments.gateway import http1, http2
from deployments.gateway.context import Context
from deployments.gateway.grpc import Grpc
from deployments.gateway.port import Port
from deployments.gateway.rest import Rest
from deployments.gateway.router import Router
from deployments.gateway.targets import Reach
from deployments.replica.sockets import SocketServer
from serving.config.server import ServerConfig
from serving.config.settings import Listener
from serving.engine.runner import Runner
from serving.lifecycle.table import Address, ModelRoutes, Route, Table
from serving.loaders.base import LoadOptions, Servable
from serving.protocol import framing, protos, tensor_proto
from serving.protocol.signature import Signature, TensorSpec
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

    async def _open(self, listener, table):
        router = Router(Reach("here", None), listener.config)
        router.apply(table)
        context = Context(listener, router, None)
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
        started.append(Gateway(Path(folder), channel or {}, **flags))
        return started[0]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield start
        (gateway,) = started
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
        fields["content-type"] = "application/grpc"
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
