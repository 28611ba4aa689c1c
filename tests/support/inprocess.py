"""A real watcher, gateway and replicas in the test's own process, which start at once."""

import asyncio
import inspect
import logging
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import uvloop

from serving.config.server import ServerConfig
from serving.config.settings import digest, read_settings
from serving.core.routes import Address
from serving.engine.loading import Folders
from serving.engine.replica import Replica
from serving.errors import Code, ServingError
from serving.gateway.gateway import Gateway
from serving.gateway.pool import Transports
from serving.lifecycle.fleet import Cluster
from serving.watcher import takeover
from serving.watcher.apps import HostApp
from serving.watcher.watcher import Watcher
from tests.support.server import Client, tenserve, until

TOKEN = "admin-token"


class InProcess(Client):
    """It is its watcher's Backend too, in place of Ray."""

    prefix, head = "app", "node"

    def __init__(self, folder, *models, **flags):
        super().__init__()
        quick = {"file_system_poll_wait_seconds": 0.05, "shutdown_timeout_seconds": 2}
        ports = {"port": self.port, "rest_api_port": self.rest_port}
        self.folder, self.flags = folder, quick | ports | {"state_dir": f"{folder}/state"} | flags
        self.models, self.apps, self.snapshot, self.lines = models, {}, None, []
        self.drops = lambda method: False  # Whether the watcher's answer to a call is lost.
        self._node, self._threads = Path(tempfile.mkdtemp(dir="/tmp")), ThreadPoolExecutor(64)
        self.loop, self.watcher = uvloop.new_event_loop(), None
        self._handler = logging.Handler()
        self._handler.emit = lambda record: self.lines.append(record.getMessage())

    def __enter__(self):
        logging.getLogger("tenserve").addHandler(self._handler)
        logging.getLogger("tenserve").setLevel(logging.INFO)
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.start_watcher()
        until(lambda: self.get("/healthz"))
        return self

    def __exit__(self, *_):
        async def close():
            await self.watcher.close()
            self.watcher = None
            await self._deploy({})
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=0.3)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.call(close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        logging.getLogger("tenserve").removeHandler(self._handler)
        shutil.rmtree(self._node, ignore_errors=True)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def start_watcher(self, *models, release="1", **flags):
        """In place of the one that runs, as `serve deploy` does."""

        async def start(state):
            self.watcher = Watcher(*state, self, ())

        if old := self.watcher:
            self.watcher = None
            self.call(old.close())
        self.models, self.flags = models or self.models, self.flags | flags
        entries = [each | {"base_path": str(each["base_path"])} for each in self.models]
        listed = {} if "model_config_file" in self.flags else {"models": entries}
        settings = read_settings(ServerConfig.read(self.flags | listed), digest(TOKEN.encode()))
        self.call(start(takeover.start(settings, self, release)))

    async def _ask(self, method, *arguments, seconds=30):
        if watcher := self.watcher:
            answer = getattr(watcher if hasattr(watcher, method) else watcher.admin, method)(
                *arguments
            )
            answer = await answer if inspect.isawaitable(answer) else answer
            if not self.drops(method):
                return answer
        raise ServingError(Code.UNAVAILABLE, "The watcher is away.")

    def deploy(self, wanted):
        self.call(self._deploy(wanted))

    async def _deploy(self, wanted):
        for name in self.apps.keys() - wanted.keys():
            self.loop.create_task(self.apps.pop(name).stop())
        for name, app in wanted.items():
            if name not in self.apps and isinstance(app, HostApp):
                address = Address(name, self.head, f"{self._node}/{name}", 2)
                folders = Folders(self._node, self._node, self._node / "g")
                self.apps[name] = Replica(
                    app.assignment, address, folders, self._threads, self._ask
                )
                self.loop.create_task(self._start(self.apps[name]))
            elif name not in self.apps and app:
                transports = Transports(self.head, None)
                self.apps[name] = Gateway(
                    name, app.listener, transports, self._ask, self._node / "g", True
                )

    async def _start(self, replica):
        with suppress(ServingError):
            await replica.start()

    def observe(self):
        return Cluster(frozenset(self.apps))

    def step_aside(self, loaders):
        pass

    def save_snapshot(self, snapshot):
        self.snapshot = snapshot

    def load_snapshot(self):
        return self.snapshot

    def decide(self, model, action, **fields):
        path = f"/admin/models/{model}/{action}"
        return self.request("POST", path, fields, {"Authorization": f"Bearer {TOKEN}"})

    def command(self, *arguments):
        (self.folder / "token").write_text(TOKEN)
        url = f"--url=http://127.0.0.1:{self.rest_port}"
        return tenserve(*arguments, url, f"--token_file={self.folder}/token")

    def history(self, model):
        return [
            each["what"] for each in self.get(f"/admin/models/{model}/history").json()["history"]
        ]

    def log(self):
        return "\n".join(self.lines)
