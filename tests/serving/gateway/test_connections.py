"""What a gateway's two ports do with clients that are slow, large, odd or gone."""

import fcntl
import gzip
import os
import select
import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from email.utils import parsedate_to_datetime

import grpc
import ngh2
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from serving.config.server import ServerConfig
from serving.config.settings import Listener
from serving.gateway.net import listeners
from serving.protocol import framing, protos
from serving.watcher import telemetry
from tests.serving.lifecycle.test_versions import world_with
from tests.support.gateway import PREDICT, Peer, request
from tests.support.server import free_port, grpc_predict, is_open, until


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
    until(lambda: not gateway.clients.connections)


def test_the_grace_of_an_old_connection_ends(start):
    peer = Peer(start({"max_connection_age_ms": 100, "max_connection_age_grace_ms": 100}))
    peer.begin(framing.grpc_frame(request("wait")))
    assert peer.status() is None


def test_a_large_reply_outlasts_a_shutdown(start):
    gateway = start(shutdown_timeout_seconds=20)
    with gateway.channel() as channel:
        call = channel.unary_unary(PREDICT).future(request("wait", 1_000_000))
        gateway.model.waiting.wait()
        closing = gateway.call(gateway.real.stop())
        until(lambda: gateway.clients.closing)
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
    until(lambda: not gateway.clients.connections)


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
        assert [len(reply.list_services_response.service) for reply in replies] == [4] * 3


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
    until(lambda: gateway.clients.uploading)
    until(
        lambda: not gateway.clients.uploading or peer.h2.send_data(stream, b" ") or peer.flush(), 10
    )
    assert peer.status() == 4


def test_uploads_share_a_budget(start):
    gateway, body = start(), gzip.compress(b'{"inputs": [1]}' + b" " * 100_000)
    gateway.clients.max_uploading = 1000
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(HEAD % 1000 + bytes(999))
        until(lambda: gateway.clients.uploading)
        assert b"Too many uploads" in gateway.predict("m").body
    until(lambda: not gateway.clients.uploading)
    reply = gateway.request("POST", "/v1/models/m:predict", body, {"Content-Encoding": "gzip"})
    assert reply.json() == {"outputs": [1]}


def test_probes_fail_before_the_models_are_there_and_at_shutdown(start):
    gateway, ask = start(), health_pb2.HealthCheckRequest()
    plane, ready = gateway.real.plane, gateway.table
    with gateway.channel() as channel:
        health = health_pb2_grpc.HealthStub(channel)
        watched = health.Watch(ask, timeout=20)

        def probes():
            codes = next(watched).status, health.Check(ask).status
            return *codes, gateway.get("/readyz").status, gateway.get("/healthz").status

        assert probes() == (1, 1, 200, 200)
        plane.table = replace(ready, ready=False)
        assert probes() == (2, 2, 503, 200)
        plane.table = ready
        assert probes() == (1, 1, 200, 200)
        gateway.clients.closing = True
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
    head, other = start(), start()
    head.watcher_metrics = telemetry.metrics(world_with({1: "good"}).controller, {}, 0, 0)
    for gateway, calls in ((head, 2), (other, 3)):
        for _ in range(calls):
            gateway.predict("m")
    for name, expected in (("request_count", [2, 3]), ("model_warmup_latency_count", [1, None])):
        assert [each.counts(name, "status").get(("OK",)) for each in (head, other)] == expected


def test_a_caller_that_leaves_during_unpacking_is_counted(start):
    gateway, head = start(), HEAD.replace(b"Content-", b"Content-Encoding: gzip\r\nContent-")
    body = gzip.compress(b'{"signature_name": "wait", "inputs": [1]}' + b" " * 20_000_000)
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(head % len(body) + body)
        until(lambda: gateway.clients.connections)
    peer, body = Peer(gateway), gzip.compress(request("wait", 5_000_000))
    peer.h2.reset_stream(peer.begin(b"\1" + len(body).to_bytes(4) + body))
    peer.flush()
    expected = {("m", "CANCELLED"): 1, ("", "CANCELLED"): 1, ("m", "OK"): 0}
    until(lambda: gateway.counts("request_count", "model_name", "status") == expected, 10)
    until(lambda: not (gateway.clients.uploading))
    peer.socket.close()


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_client_that_half_closes_gets_its_reply(start, version):
    gateway, body = start(), b'{"signature_name": "wait", "inputs": [7]}'
    with socket.create_connection(("127.0.0.1", gateway.rest_port), timeout=20) as connection:
        connection.sendall(HEAD.replace(b"1.1", version) % len(body) + body)
        connection.shutdown(socket.SHUT_WR)
        until(lambda: any(each.half_closed for each in list(gateway.clients.connections)))
        gateway.model.gate.set()
        reply = connection.makefile("rb").read()
    assert (reply[:12], reply.endswith(b'{"outputs":[7.0]}')) == (b"HTTP/1.1 200", True)


def test_a_grpc_client_that_half_closes_gets_its_reply(start):
    peer = Peer(gateway := start())
    peer.begin(framing.grpc_frame(request("wait")))
    peer.socket.shutdown(socket.SHUT_WR)
    until(lambda: any(each.half_closed for each in list(gateway.clients.connections)))
    gateway.model.gate.set()
    assert ngh2.TrailersReceived in map(type, peer.events(answer=False))


def test_calls_wait_while_their_client_does_not_read_and_others_go_on(start):
    peer = Peer(gateway := start(max_queued_bytes=32 << 20))
    for _ in range(300):
        peer.begin(framing.grpc_frame(request("large")))
    until(lambda: gateway.real.plane.dispatchers["i"].scheduler.parked)
    assert all(gateway.predict("m").status == 200 for _ in range(20))
    assert sum(b"large" in body for body in gateway.bodies) < 64
    ended = (event for event in peer.events() if type(event) is ngh2.TrailersReceived)
    assert {dict(next(ended).headers)[b"grpc-status"] for _ in range(300)} == {b"0"}


def test_many_clients_that_do_not_read_hold_a_bounded_sum(start):
    gateway, most = start(max_queued_bytes=16 << 20), 0
    peers = [Peer(gateway) for _ in range(30)]
    for peer in peers * 15:
        peer.begin(framing.grpc_frame(request("large")))
    while len(gateway.clients.connections) > 20 or not most:  # Some are sent away.
        most = max(most, sum(each.unsent for each in list(gateway.clients.connections)))
    assert 0 < most < 200 << 20  # Each of 16 lanes may have 8 MiB on its way.
    assert gateway.predict("m").status == 200


def test_idle_connections_make_room_for_a_caller(start):
    gateway = start()
    gateway.clients.descriptor_ceiling = ceiling = psutil.Process().num_fds() + 100
    with ExitStack() as idle:
        for port in (gateway.port, gateway.rest_port) * 100:
            with socket.create_connection(("127.0.0.1", port)) as client:  # Keep it out of the way.
                idle.callback(os.close, fcntl.fcntl(client, fcntl.F_DUPFD, ceiling + 50))
            assert gateway.get("/healthz").status == 200
        assert len(gateway.clients.connections) <= 100
        assert gateway.predict("m").status == 200


def test_what_old_clients_and_load_balancers_need(start):
    gateway = start()
    old = b"POST http://localhost/v1/models/m:predict HTTP/1.0\r\nExpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", gateway.rest_port), timeout=20) as connection:
        connection.sendall(old + b'Content-Length: 15\r\n\r\n{"inputs": [1]}')
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert (
        abs(
            parsedate_to_datetime(gateway.get("/healthz").headers["Date"]).timestamp() - time.time()
        )
        < 9
    )
    peer = Peer(gateway)
    peer.begin(b"", **{":path": "/AWS.ALB/healthcheck"})
    assert peer.status() == 12


def test_a_reserved_port_is_not_given_out_but_can_be_listened_on():
    listener = Listener.of(ServerConfig(models=(), port=free_port(), rest_api_port=0))
    (held,) = listeners.reserve(listener)
    with held, socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", listener.port))
        assert not is_open(listener.port)
        listeners.bind_all(listener)["port"].close()
