"""Seeded faults under load. Every answer is checked against the version that it names."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from serving.storage import open_store
from tests.serving.platforms.conftest import COUNT
from tests.serving.platforms.test_open_inference import numbers, open_events
from tests.serving.platforms.test_python import CALLS
from tests.support import stores
from tests.support.models import write_python, write_table
from tests.support.server import REPOSITORY, Server, Traffic, until, write_config

SECONDS = float(os.environ.get("SOAK_SECONDS", 60))
COLD = 40
DATA = "variables/variables.data-00000-of-00001"


class Chaos:
    """`saved` is a SavedModel, `pair` has two replicas and a label, `judged` has a rollout,
    `remote` is on S3, and `whole` calls a version of `pair`. Version N answers x + N."""

    def __init__(self, folder, exports, relay):
        self.folder, self.exports, self.relay = folder, exports, relay
        self.random, self.config = random.Random(0), folder / "models.json"
        self.newest = Counter()
        self.label, self.killed_at, self.slow_reader = 1, 0.0, ()
        open_store("s3://soak")[0].mkdir("soak")
        for name in ("saved", "pair", "judged", "remote"):
            self.publish(name)
        self.compose()
        write_python(folder / "count/1", COUNT)
        for number in range(COLD):
            write_table(folder / f"root/cold{number}/1", 1)
        self.mend_config()

    def compose(self):
        number = self.newest["whole"] = self.newest["pair"]
        if not (self.folder / f"whole/{number}").exists():
            draft = self.folder / "next"
            write_python(draft, CALLS["coroutine"].replace("'t'", "'pair'"), {"pair": number})
            (self.folder / "whole").mkdir(exist_ok=True)
            draft.rename(self.folder / f"whole/{number}")

    def call_cold(self, at_rest=False):
        """There is room for only a few of these, and for none while the others swap."""
        for number in self.random.sample(range(COLD), 5):
            reply = self.server.predict(f"cold{number}", [2])
            away = reply.status == 503 and time.monotonic() - self.killed_at < 30
            if not at_rest and (away or reply.status == 429):
                return
            assert reply.status == 200, reply.body
            assert reply.json()["predictions"][0]["values"] == 3

    def stream(self):
        assert numbers(open_events(self.server, 13)[1].read()) == list(range(1000, 1013))

    def read_slowly(self):
        """It takes one result of an endless stream, and leaves when the next such reader comes."""
        for each in self.slow_reader:
            each.close()
        self.slow_reader = open_events(self.server, -(10**9))

    def poison(self):
        for body in (b"[" * 9999, b'{"instances": [["a"], 1]}', self.random.randbytes(999)):
            for name in ("saved", "whole", "pair"):
                assert self.server.request("POST", f"/v1/models/{name}:predict", body).status == 400

    def mend_config(self):
        table, shared = {"model_platform": "lookup_table"}, {"isolation": "shared"}
        rollout = {"step_seconds": 1, "min_requests": 10, "steps": [50], "keep_previous_seconds": 2}
        models = {
            "saved": {"isolation": "dedicated"},
            "pair": table | {"replicas": 2, "version_labels": {"stable": self.label}},
            "judged": table | shared | {"rollout": rollout},
            "remote": table | shared | {"base_path": "s3://soak/remote"},
            "whole": {"model_platform": "python"},
            "count": {"model_platform": "python"},
        }
        pinned = {"load_on_demand": False}
        write_config(
            self.config,
            [{"name": n, "base_path": self.folder / n} | pinned | m for n, m in models.items()],
        )

    def publish(self, name=None, damage=None):
        name = name or self.random.choice(["saved", "pair", "judged", "remote"])
        self.newest[name] += 1
        number, draft = self.newest[name], self.folder / "next"
        if name == "saved":
            shutil.copytree(self.exports.path("affine", number), draft)
        else:
            write_table(draft, number)
        if damage:
            damage(draft / (DATA if name == "saved" else "table.npz"))
        if name == "remote":
            self.relay.down = False
            open_store("s3://soak")[0].pipe(
                f"soak/remote/{number}/table.npz", (draft / "table.npz").read_bytes()
            )
            shutil.rmtree(draft)
        else:
            (self.folder / name).mkdir(exist_ok=True)
            draft.rename(self.folder / name / str(number))

    def half_copy(self):
        self.publish(damage=lambda path: os.truncate(path, path.stat().st_size // 2))

    def corrupt(self):
        self.publish(damage=lambda path: path.write_bytes(bytes(path.stat().st_size)))

    def delete(self):
        name = self.random.choice(["saved", "judged"])
        shutil.rmtree(self.folder / name / str(self.newest[name]), ignore_errors=True)

    def move_label(self):
        self.label = self.newest["pair"]
        self.mend_config()

    def break_config(self):
        self.config.write_text(self.config.read_text()[:50])

    def toggle_s3(self):
        self.relay.down = not self.relay.down

    def kill(self):
        # One at a time: with two replicas, a call may lose one.
        if time.monotonic() - self.killed_at > 30:
            self.killed_at = time.monotonic()
            with suppress(LookupError, ProcessLookupError):
                versions = self.server.admin("pair")["versions"]
                pairs = [each["replicas"] for each in versions if each["state"] == "AVAILABLE"]
                victims = [self.server.admin()["watcher"], *(p[0] for p in pairs if len(p) == 2)]
                os.kill(self.random.choice(victims)["pid"], signal.SIGKILL)

    def act(self):
        acts = [self.half_copy, self.corrupt, self.delete, self.move_label, self.break_config]
        acts += self.compose, self.call_cold, self.stream, self.read_slowly, self.poison
        self.random.choice(
            [*acts, self.mend_config, self.toggle_s3, self.kill, *[self.publish] * 6]
        )()

    def settle(self):
        """Everything mended and on a good newest version. Returns what the server holds."""
        for name in ("saved", "pair", "judged", "remote"):
            self.publish(name)
        self.move_label()
        self.compose()
        self.read_slowly()
        until(
            lambda: all(self.server.available(name) == {n} for name, n in self.newest.items()), 150
        )
        self.call_cold(at_rest=True)
        until(lambda: len(self.server.titled(":Replica")) == 7, 60)
        records = until(lambda: (now := self.ray_records())["apps"] == 8 and now)
        processes = self.server.titled("")
        files = [path for path in Path(processes[1].cwd()).rglob("*") if path.is_file()]
        return {
            "memory MB": self.server.memory() >> 20,
            "descriptors": sum(map(psutil.Process.num_fds, processes)),
            "threads": sum(map(psutil.Process.num_threads, processes)),
            "files": len(files),
            "disk MB": sum(path.stat().st_size for path in files) >> 20,
        } | records

    def ray_records(self):
        raylet = next(each for each in self.server.processes() if each.name() == "raylet")
        (address,) = (
            a.partition("=")[2] for a in raylet.cmdline() if a.startswith("--gcs-address")
        )
        command = sys.executable, "-m", "tests.support.ray_records", address
        printed = subprocess.check_output(command, env=raylet.environ(), cwd=REPOSITORY, timeout=90)
        return json.loads(printed.splitlines()[-1])


def test_soak(tmp_path, exports, monkeypatch):
    with ExitStack() as stack:
        relay = stores.Relay(stack.enter_context(stores.s3_server()))
        stack.callback(relay.close)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        chaos = Chaos(tmp_path, exports, relay)
        flags = (
            "--model_config_file_poll_wait_seconds=1",
            "--file_system_poll_wait_seconds=1",
            "--max_num_load_retries=0",
            "--cache_bytes=100000",
            "--model_root=root",
            "--load_on_demand",
            # The others take 810 MiB at rest, and more in a swap. Then cold calls must wait.
            f"--max_loaded_bytes={(810 + 40) << 20}",
        )
        server = chaos.server = stack.enter_context(
            Server(tmp_path, f"--model_config_file={chaos.config}", *flags)
        )
        until(lambda: server.get("/readyz").status == 200)
        names = "saved", "pair", "pair/labels/stable", "judged", "remote", "whole"
        loads = [
            stack.enter_context(
                Traffic(server, name, table=name not in ("saved", "whole"), pause=0.05)
            )
            for name in names
        ]
        held = []
        for part in (0.2, 0.8):
            deadline = time.monotonic() + part * SECONDS
            while time.monotonic() < deadline:
                chaos.act()
                assert server.get("/monitoring/prometheus/metrics").status == 200
                time.sleep(1.5)  # The pace of the faults.
            held.append(chaos.settle())
    swaps = sum(len(load.versions) - 1 for load in loads if "labels" not in load.model)
    print(f"{sum(load.versions.total() for load in loads)} calls, {swaps} swaps", *held, sep="\n")
    assert swaps >= SECONDS / 12
    for name in ("memory MB", "descriptors", "threads"):
        assert held[1][name] < 1.15 * held[0][name], name
    # These fill up to a bound first: trimmed logs, and Ray's last 20 dead actors and workers.
    bounds = {"files": 400, "disk MB": 110, "actors": 40, "workers": 50}
    for name, most in (bounds | {"classes": 14, "controller": 40}).items():
        assert held[1][name] <= most, name
