"""A real gateway in this process, in front of a real replica's end of the socket lane."""

import asyncio
import socket
import threading

import ngh2
import numpy as np
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from serving.config.server import ServerConfig
from serving.config.settings import Listener, Secrets
from serving.core.reports import GatewayReport, Update, pack, unpack
from serving.core.routes import Address, ModelRoutes, Route, Table
from serving.core.tensors import Signature, TensorSpec
from serving.engine.runner import Runner
from serving.gateway import gateway
from serving.gateway.pool import Transports
from serving.loaders.base import LoadOptions, Servable
from serving.protocol import protos, tensor_proto
from serving.transport.socket_server import SocketServer
from tests.support.server import Client, until

PREDICT = "/tensorflow.serving.PredictionService/Predict"


class Gated(Servable):
    """Answers x. The signature `wait` does so only once `gate` is set, and `large` gives a MiB."""

    def __init__(self):
        spec = TensorSpec(np.dtype("f"))
        names = "serving_default", "wait", "large"
        self.signatures = dict.fromkeys(names, Signature({"x": spec}, {"y": spec}))
        self.gate, self.waiting = threading.Event(), threading.Event()

    def run(self, signature, inputs, outputs):
        if signature == "wait":
            self.waiting.set()
            self.gate.wait()
        return {"y": np.ones(1 << 18, "f") if signature == "large" else inputs["x"]}


class Gateway(Client):
    """It answers its gateway as a watcher would."""

    def __init__(self, folder, channel=None, secrets=None, **flags):
        super().__init__()
        self.model, self.loop, self.bodies = Gated(), uvloop.new_event_loop(), []
        self.secrets, self.watcher_metrics, self.reloads = secrets or Secrets(), b"", 0
        runner = Runner("m", 1, self.model, LoadOptions())

        def answer(message, todo, done):
            self.bodies += [bytes(call.body[:999]) for call in message.calls]
            runner.answer(todo, done, None)

        SocketServer(folder / "s", answer)
        route = Route("i", 1, None, (Address("r", "here", str(folder / "s")),))
        self.table = Table(1, {"m": ModelRoutes({1: route}, 1)}, True)
        config = ServerConfig(models=(), port=self.port, rest_api_port=self.rest_port, **flags)
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.call(self._open(Listener.of(config, channel=channel or {}), folder)).result()
        until(lambda: self.real._ports)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def counts(self, name, *labels):
        page = self.get("/monitoring/prometheus/metrics").body.decode()
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        named = [s for s in samples if s.name == f":tensorflow:serving:{name}"]
        return {tuple(s.labels[label] for label in labels): s.value for s in named}

    async def _open(self, listener, folder):
        transports = Transports("here", None)
        self.faults = []
        self.loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self.real = gateway.Gateway("g", listener, transports, self._answer, folder / "g", True)
        self.clients = self.real.clients

    async def _answer(self, method, *arguments, seconds):
        if method == "sync":
            is_new = unpack(GatewayReport, arguments[0]).serial != self.table.serial
            await asyncio.sleep(0 if is_new else 0.05)
            return pack(Update(self.table if is_new else None))
        self.reloads += method == "reload"
        return {"secrets": pack(self.secrets), "metrics": self.watcher_metrics}.get(method, {})

    def close(self):
        self.model.gate.set()
        self.call(self.real.stop()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        assert (self.clients.uploading, self.faults) == (0, [])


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

    def begin(self, body, end=True, **more):
        fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": PREDICT}
        fields |= {"content-type": "application/grpc", "grpc-encoding": "gzip"} | more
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
