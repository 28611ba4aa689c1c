"""The real Manager, with storage, replicas and a gateway in memory, on a clock of its own."""

import pickle

from serving.config.models import ModelList
from serving.config.server import ServerConfig
from serving.config.settings import read_settings
from serving.errors import Code, ServingError
from serving.lifecycle import decisions
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.manager import Manager
from serving.lifecycle.record import FORMAT, Record
from serving.lifecycle.state import Cluster, Found, Info, Listing, Mishap, ReplicaReport
from serving.lifecycle.table import Address, GatewayReport
from serving.loaders.base import Inspection
from serving.protocol.addressing import ModelSpec

LOAD_SECONDS = 5


class World:
    """A version's content is a word: good, half, broken, crashes, hangs or stateful."""

    def __init__(self, gpus=0, **flags):
        config = ServerConfig.read({"models": [], "state_dir": "/state"} | flags)
        self.manager = Manager(read_settings(config), Fleet("app", (gpus,)))
        self.now, self.gpus = 1000.0, gpus
        self.storage, self.outage = {}, set()
        self.started = {}  # When each (host, replica number, instance) began to load.
        self.calls, self.evidence, self.log, self.loads = 0, None, [], []
        self._writes = 0

    def configure(self, **settings):
        self.configure_all([{"name": "m", "base_path": "/m"} | settings])

    def configure_all(self, models):
        self.manager.configure(ModelList.read({"models": models}).models)

    def put(self, version, content="good", base="/m"):
        self._writes += 1
        self.storage.setdefault(base, {})[version] = f"{content} {self._writes}"

    def delete(self, version, base="/m"):
        self.storage.get(base, {}).pop(version, None)

    def decide(self, action, **fields):
        model = self.manager.models["m"]
        decision = decisions.complete(model, decisions.Decision(action=action, **fields))
        decisions.apply(model, model.record, decision, self.now)
        self.manager.touch("m")

    def restart_watcher(self):
        self.manager = pickle.loads(pickle.dumps(self.manager))
        self.manager.configure(self.manager.configs())

    def restart_everything(self):
        old, self.started = self.manager, {}
        self.manager = Manager(old.settings, Fleet("app", (self.gpus,)))
        self.manager.configure(old.configs())
        for name, model in old.models.items():
            self.manager.models[name].record = model.record

    def run(self, seconds=20):
        for _ in range(seconds):
            self.now += 1
            self._poll()
            self._run_hosts()
            self._report_gateway()
            self.manager.tick(self.now)
            self.log += [line.text for line in self.manager.journal.lines]
            self.manager.journal.lines.clear()
        return self

    def _poll(self):
        for name, model in self.manager.models.items():
            base, old = model.config.base_path, model.listing
            versions = self.storage.get(base, {})
            if base in self.outage or not versions:
                listing = Listing(
                    old.folders, old.found, "cannot list", old.listed_at, old.checked_at
                )
            else:
                found = {
                    v: Found(
                        str(v),
                        versions[v],
                        problem="a file is missing." * versions[v].startswith("half"),
                        traits=Inspection(versions[v].startswith("stateful"), uses_gpu=True),
                    )
                    for v in self.manager.interest(name) & versions.keys()
                }
                listing = Listing({v: str(v) for v in versions}, found, "", self.now, self.now)
            self.manager.hear_listing(name, base, listing, Record(FORMAT))

    def _run_hosts(self):
        hosts, crashed = self.manager.fleet.hosts, {}
        self.started = {
            k: at for k, at in self.started.items() if k[0] in hosts and k[1] < hosts[k[0]].count
        }
        for host in list(hosts.values()):
            for number in range(host.count):
                running = {key[:2] for key in self.started if key[0] in hosts}
                used = sum(hosts[name].resources.gpus or 0 for name, _ in running)
                if (host.name, number) in running or used + (host.resources.gpus or 0) <= self.gpus:
                    crashed |= self._run_replica(host, number)
        self.manager.hear_cluster(Cluster({*hosts, "gateway"}, crashed, (self.gpus,)), self.now)

    def _run_replica(self, host, number):
        ended = {}
        for instance, spec in host.specs.items():
            if (host.name, number, instance) not in self.started:
                self.started[host.name, number, instance] = self.now
                self.loads.append(spec.version)
            if self.now - self.started[host.name, number, instance] >= LOAD_SECONDS:
                ended[instance] = spec.fingerprint.split()[0]
        loaded = frozenset(key for key, content in ended.items() if content in ("good", "stateful"))
        report = ReplicaReport(
            host.name,
            Address(f"{host.name}/{number}", "node", ""),
            frozenset(host.specs.keys() - loaded),
            loaded,
            dict.fromkeys(loaded, Info()),
            {
                key: Mishap(Code.DATA_LOSS, "bad checksum")
                for key in ended
                if ended[key] == "broken"
            },
        )
        self.manager.hear_replica(report, self.now)
        return {host.name: "it crashed"} if "crashes" in ended.values() else {}

    def _report_gateway(self):
        report = GatewayReport("gateway", self.manager.table.serial)
        if model := self.manager.table.models.get("m"):
            if model.default in model.versions and self.calls:
                report.load[model.versions[model.default].instance] = self.calls
            if model.experiment and self.evidence:
                report.evidence[model.experiment.route.instance, model.experiment.stage] = (
                    self.evidence
                )
        self.manager.hear_gateway(report, self.now)

    def serves(self, label=None, name="m"):
        """The version that a call reaches, which must really be loaded; None if it fails."""
        try:
            route = self.manager.table.resolve(ModelSpec(name, None, label))
        except ServingError:
            return None
        assert route.host is None or route.instance in self.manager.fleet.hosts[route.host].specs
        return route.version

    def states(self):
        return {each.version: each.state for each in self.manager.table.models["m"].statuses}

    def available(self):
        return set(self.manager.table.models["m"].versions)

    def replicas(self):
        return sorted(host.count for host in self.manager.fleet.hosts.values())
