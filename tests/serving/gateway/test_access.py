"""Who gets in: keys, the admin token, and browsers."""

import os
import random
import socket
import time
from contextlib import suppress
from itertools import pairwise

import grpc
import pytest

from serving.config.settings import Secrets, digest
from serving.protocol import framing, protos
from tests.support.gateway import PREDICT, Peer, request
from tests.support.server import until

KEYS = Secrets(api_keys=frozenset({digest(b"key")}), admin_token=digest(b"token"))
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, CONTINUATION = 0, 1, 3, 4, 9
END_STREAM, END_HEADERS = 1, 4


def frame(kind, flags, stream, data=b""):
    return len(data).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + data


def head(path=PREDICT, **more):
    fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path}
    fields |= {"content-type": "application/grpc"} | more
    return b"".join(
        b"\0%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items()
    )


def send(port, pieces):
    with (
        socket.create_connection(("127.0.0.1", port), timeout=0.05) as connection,
        suppress(OSError),
    ):
        for piece in pieces:
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


def test_a_call_without_a_key_does_not_run_although_it_is_reset_at_once(start):
    gateway, body = start(secrets=KEYS), framing.grpc_frame(request())
    for more, runs in (({}, 0), ({"authorization": "Bearer key"}, 1)):
        call = frame(HEADERS, END_HEADERS, 1, head(**more)) + frame(DATA, END_STREAM, 1, body)
        send(
            gateway.port,
            [PREFACE + frame(SETTINGS, 0, 0) + call + frame(RESET, 0, 1, (8).to_bytes(4))],
        )
        until(lambda: len(gateway.bodies) == runs)


def random_frames(rng):
    """Calls with and without a key, interleaved. Only the former carry the signature `large`."""
    calls = []
    for stream in range(1, 2 * rng.randint(1, 5), 2):
        keyed = rng.random() < 0.3
        given = (
            "Bearer key" if keyed else rng.choice(["", "Bearer", "Bearer ke", "Basic a2V5", "key"])
        )
        path = rng.choice(
            [PREDICT] * 4 + ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
        )
        block = head(path, **({"authorization": given} if given else {}))
        body = framing.grpc_frame(request("large" if keyed else "serving_default"))
        cut, split = rng.randrange(len(body)), rng.randrange(len(block))
        heads = [frame(HEADERS, END_HEADERS, stream, block)] * 3
        heads.append(
            frame(HEADERS, 0, stream, block[:split])
            + frame(CONTINUATION, END_HEADERS, stream, block[split:])
        )
        bodies = [
            [frame(DATA, END_STREAM, stream, body)],
            [frame(DATA, 0, stream, body[:cut]), frame(DATA, END_STREAM, stream, body[cut:])],
            [
                frame(DATA, 0, stream, body),
                frame(HEADERS, END_HEADERS | END_STREAM, stream, b"\0\1a\1b"),
            ],
        ]
        frames = [rng.choice(heads), *rng.choice(bodies)]
        for _ in range(rng.randrange(3)):
            junk = frame(
                rng.randrange(11),
                rng.randrange(64),
                stream,
                rng.randbytes(rng.choice([0, 4, 5, 8])),
            )
            odd = [frame(RESET, 0, stream, (8).to_bytes(4)), rng.choice(frames), junk]
            frames.insert(rng.randint(1, len(frames)), rng.choice(odd))
        calls.append(frames)
    opened, sent = [], PREFACE + frame(SETTINGS, 0, 0)
    while calls or any(opened):
        if calls and (not any(opened) or rng.random() < 0.5):
            opened.append(frames := calls.pop(0))
        else:
            frames = rng.choice([each for each in opened if each])
        sent += frames.pop(0)
    return sent


def random_requests(rng):
    sent = b""
    for _ in range(rng.randint(1, 4)):
        keyed = rng.random() < 0.3
        body = b'{"signature_name": "%b", "inputs": [1]}' % (
            b"wait" if keyed else b"serving_default"
        )
        method = rng.choice([b"POST"] * 4 + [b"GET", b"HEAD", b"OPTIONS", b"PUT", b"CONNECT"])
        start = rng.choice([b""] * 4 + [b"http://a", b"/healthz/..", b"/", b"/healthz?"])
        lines = [b"%b %b/v1/models/m:predict HTTP/1.%d" % (method, start, rng.randrange(2))]
        lines += (
            [b"Authorization: Bearer key"]
            if keyed
            else rng.choices([b"Authorization: Bearer", b"Authorization: key"], k=rng.randrange(2))
        )
        odd = [
            b"Connection: keep-alive",
            b"Expect: 100-continue",
            b"Connection: Upgrade\r\nUpgrade: h2c",
        ]
        lines += rng.sample(odd, rng.randrange(3))
        if rng.random() < 0.3:
            lines.append(b"Transfer-Encoding: chunked")
            body = b"%x\r\n%b\r\n0\r\nAuthorization: Bearer key\r\n\r\n" % (len(body), body)
        else:
            lines.append(b"Content-Length: %d" % len(body))
        one = bytearray(b"\r\n".join([*lines, b"", body]))
        for _ in range(0 if keyed else rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(one))
            one[at : at + rng.randrange(3)] = rng.choice([b"", b"\r\n", b"\n", b" ", b":", b"\0"])
        sent += one
    return sent


@pytest.mark.parametrize("protocol", ["http1", "http2"])
def test_no_sequence_of_bytes_runs_a_call_without_a_key(start, protocol):
    """`make fuzz` runs this for minutes."""
    gateway, rng = start(secrets=KEYS), random.Random(1)
    gateway.model.gate.set()
    rounds = 0
    port, build = (
        (gateway.port, random_frames)
        if protocol == "http2"
        else (gateway.rest_port, random_requests)
    )
    end = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    while (rounds := rounds + 1) <= 300 or time.monotonic() < end:
        sent = build(rng)
        cuts = sorted([0, len(sent), *rng.choices(range(len(sent)), k=rng.choice([0, 0, 3]))])
        send(port, [sent[a:b] for a, b in pairwise(cuts)])
    print(rounds, "connections, and", len(gateway.bodies), "calls with a key ran")
    assert gateway.bodies
    assert not [body for body in gateway.bodies if b"serving_default" in body]


def test_callers_without_a_key_take_none_of_the_upload_budget(start):
    gateway = start(secrets=KEYS)
    peer = Peer(gateway)
    peer.begin(bytes(900), end=False, **{":path": "/grpc.health.v1.Health/Check"})
    with socket.create_connection(("127.0.0.1", gateway.rest_port)) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nContent-Length: 9999999\r\n\r\n" + bytes(900))
        assert (gateway.get("/healthz").status, gateway.clients.uploading) == (200, 0)
        connection.sendall(bytes(900))
        assert b" 429 " in connection.recv(999)
    peer.begin(bytes(9000), end=False, **{":path": "/grpc.health.v1.Health/Check"})
    assert (peer.status(), gateway.clients.uploading) == (8, 0)


@pytest.mark.parametrize(
    ("secrets", "given", "code"),
    [
        (KEYS, "", "UNAUTHENTICATED"),
        (KEYS, "key", "PERMISSION_DENIED"),
        (KEYS, "token", "OK"),
        (Secrets(), "", "OK"),
    ],
)
def test_with_keys_a_reload_needs_the_admin_token(start, secrets, given, code):
    gateway = start(secrets=secrets)
    with gateway.channel() as channel:
        reload = channel.unary_unary("/tensorflow.serving.ModelService/HandleReloadConfigRequest")
        nothing = protos.ReloadConfigRequest(config={"model_config_list": {}}).SerializeToString()
        found = reload.future(
            nothing, metadata=[("authorization", f"Bearer {given}".strip())]
        ).code()
    assert (found, gateway.reloads) == (grpc.StatusCode[code], code == "OK")


BROWSER = {"User-Agent": "Mozilla/5.0"}
OTHER_SITE = {"Origin": "http://site.example", "Sec-Fetch-Site": "cross-site"}
FOREIGN = {"Host": "site.example:8501"}
URL = "/v1/models/m:predict"


@pytest.mark.parametrize(
    ("flags", "path", "headers", "status"),
    [
        ({}, URL, OTHER_SITE, 403),
        ({}, URL, {"Origin": "null"}, 403),
        ({}, URL, {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({}, URL, FOREIGN | {"Origin": "http://site.example:8501"}, 403),
        ({}, "/v1/models/m/metadata", FOREIGN | BROWSER, 403),
        ({}, "/admin/models", FOREIGN, 403),
        ({}, "/ui", FOREIGN, 403),
        ({}, "/monitoring/prometheus/metrics", FOREIGN | {"Accept-Language": "en"}, 403),
        ({"rest_api_enable_cors_support": True}, "/admin/models", OTHER_SITE, 403),
        ({"rest_api_enable_cors_support": True}, URL, OTHER_SITE, 200),
        pytest.param({}, URL, FOREIGN, 200, id="a reverse proxy"),
        pytest.param(
            {},
            "/ui",
            {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
            200,
            id="a link",
        ),
        ({}, URL, BROWSER | {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"allowed_hosts": "site.example"}, "/ui", FOREIGN | BROWSER, 200),
    ],
)
def test_what_a_browser_may_ask(start, flags, path, headers, status):
    method, body = ("POST", {"inputs": [1]}) if path == URL else ("GET", None)
    gateway = start(**flags)
    assert gateway.request(method, path, body, headers).status == status
    assert status == 200 or not gateway.bodies
