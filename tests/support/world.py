"""The real Controller, with storage, replicas and a gateway in memory, on a clock of its own.

A restart keeps only what was saved: the snapshot's bytes, and those of the state files.
"""

from serving.config.decision import Decision
from serving.config.models import ModelList
from serving.config.server import ServerConfig
from serving.config.settings import read_settings
from serving.core.record import Record
from serving.core.reports import GatewayReport, ReplicaReport
from serving.core.routes import Address, ModelSpec
from serving.core.specs import Found, Info, Inspection, Listing, LoadError
from serving.errors import Code, ServingError
from serving.lifecycle import decisions, snapshot, view
from serving.lifecycle.controller import Controller
from serving.lifecycle.fleet import Cluster, Fleet
from serving.sources import records

LOAD_SECONDS = 5
ERRORS = {
    "broken": LoadError(Code.DATA_LOSS, "bad checksum"),
    "starved": LoadError(Code.RESOURCE_EXHAUSTED, "too little memory", passing=True),
}


class World:
    """A version's content is a word: good, half, broken, crashes, hangs or stateful."""

    def __init__(self, gpus=0, **flags):
        config = ServerConfig.read({"models": [], "state_dir": "/state"} | flags)
        self.now, self.gpus, self.settings = 1000.0, gpus, read_settings(config)
        self.controller = Controller(self.settings, self._new_fleet("1"))
        self.storage, self.outage = {}, set()
        self.state_files, self.state_is_away = {}, False
        self.started = {}  # When each (host, replica number, instance) began to load.
        self.calls, self.evidence, self.log, self.loads = 0, None, [], []
        self.short_of_memory = self.gateway_lags = self.tolerates_faults = False
        self.has_cuda, self.room = True, 0
        self.more_load, self.stuck = {}, {}
        self._writes, self._serial, self._seen, self._snapshot = 0, 0, {}, b""

    def _new_fleet(self, release, apps=frozenset()):
        return Fleet("app", release, Cluster(apps, gpus=(self.gpus,)))

    def configure(self, **settings):
        self.configure_all([{"name": "m", "base_path": "/m"} | settings])

    def configure_all(self, models):
        self.controller.configure(ModelList.read({"models": models}).models)

    def put(self, version, content="good", base="/m"):
        self._writes += 1
        self.storage.setdefault(base, {})[version] = f"{content} {self._writes}"

    def delete(self, version, base="/m"):
        self.storage.get(base, {}).pop(version, None)

    def decide(self, action, **fields):
        edit, _ = decisions.decide(self.model(), Decision(action=action, **fields), self.now)
        self.controller.edit_record("m", edit)
        self._save_records()

    def restart_watcher(self, release=None):
        fleet = self.controller.fleet
        fleet = self._new_fleet(release or fleet.release, fleet.cluster.apps)
        self.controller, _ = snapshot.restore(self._snapshot, self.settings, fleet, self.now)
        self._seen = {}

    def restart_everything(self):
        configs, self.started, self._seen = self.controller.configs(), {}, {}
        self.controller = Controller(self.settings, self._new_fleet("1"))
        self.controller.configure(configs)

    def run(self, seconds=20):
        for _ in range(seconds):
            controller, self.now = self.controller, self.now + 1
            self._poll()
            self._run_hosts()
            self._report_gateway()
            controller.tick(self.now)
            self._save_records()
            self._snapshot = snapshot.take(controller, snapshot.Origin())
            self.log += [line.text for line in controller.journal.lines]
            controller.journal.lines.clear()
            assert self.tolerates_faults or "a fault in tenserve" not in str(self.log[-9:])
        return self

    def _read_record(self, key):
        return records.decode(self.state_files[key], "") if key in self.state_files else Record()

    def _save_records(self):
        for name, entry in self.controller.entries.items():
            if (draft := entry.record) and draft.unsaved and not self.state_is_away:
                key = name, entry.desired.config.base_path
                record = records.next_revision(self._read_record(key), draft.stored, draft.unsaved)
                self.state_files[key] = records.encode(record)
                draft.saved(record, len(draft.unsaved))
                self.controller.touch([name])

    def _poll(self):
        for name, entry in self.controller.entries.items():
            base, old = entry.desired.config.base_path, entry.listing
            versions, seen = self.storage.get(base, {}), self._seen.setdefault((name, base), {})
            if base in self.outage or not versions:
                found = {v: seen[v] for v in old.folders.keys() & seen.keys()}
                listing = Listing(old.folders, found, "cannot list", old.listed_at, old.checked_at)
            else:
                found = {
                    v: Found(
                        str(v),
                        versions[v],
                        problem="a file is missing." * versions[v].startswith("half"),
                        traits=Inspection(versions[v].startswith("stateful"), uses_gpu=True),
                    )
                    for v in self.controller.interest(name) & versions.keys()
                }
                seen |= found
                back = self.now if old.problem else old.recovered_at
                listing = Listing(
                    {v: str(v) for v in versions}, found, "", self.now, self.now, back
                )
            record = None if self.state_is_away else self._read_record((name, base))
            self.controller.hear_listing(name, base, listing, record)

    def _run_hosts(self):
        hosts, crashed = self.controller.fleet.hosts, {}
        self.started = {
            k: at for k, at in self.started.items() if k[0] in hosts and k[1] < hosts[k[0]].count
        }
        for host in list(hosts.values()):
            for number in range(host.count):
                running = {key[:2] for key in self.started if key[0] in hosts}
                used = sum(hosts[name].resources.gpus or 0 for name, _ in running)
                if (host.name, number) in running or used + (host.resources.gpus or 0) <= self.gpus:
                    crashed |= self._run_replica(host, number)
        self.controller.hear_cluster(Cluster(frozenset({*hosts, "gateway"}), crashed, (self.gpus,)))

    def _run_replica(self, host, number):
        ended = {}
        for instance, spec in host.specs.items():
            if (host.name, number, instance) not in self.started:
                self.started[host.name, number, instance] = self.now
                self.loads.append(spec.version)
            if (took := self.now - self.started[host.name, number, instance]) >= LOAD_SECONDS:
                starved = self.short_of_memory and took == LOAD_SECONDS
                ended[instance] = "starved" if starved else spec.fingerprint.split()[0]
        loaded = frozenset(key for key, content in ended.items() if content in ("good", "stateful"))
        report = ReplicaReport(
            host.name,
            Address(f"{host.name}/{number}", "node", "", 8),
            room=self.room,
            loading=frozenset(host.specs.keys() - loaded),
            loaded=loaded,
            infos=dict.fromkeys(
                loaded,
                Info(device="GPU" if host.resources.gpus and self.has_cuda else "CPU", joins=True),
            ),
            failures={key: ERRORS[word] for key, word in ended.items() if word in ERRORS},
        )
        self.controller.hear_replica(report, self.now)
        return {host.name: "it crashed"} if "crashes" in ended.values() else {}

    def _report_gateway(self):
        self._serial = self._serial if self.gateway_lags else self.controller.table.serial
        report = GatewayReport("gateway", self._serial, load=dict(self.more_load), stuck=self.stuck)
        if model := self.controller.table.models.get("m"):
            if model.default in model.versions and self.calls:
                report.load[model.versions[model.default].instance] = self.calls
            if (tried := model.experiment) and self.evidence:
                report.news.evidence[tried.route.instance, tried.stage] = self.evidence
        self.controller.hear_gateway(report, self.now)

    def route(self, label=None, name="m"):
        return self.controller.table.resolve(ModelSpec(name, None, label))

    def serves(self, label=None, name="m"):
        """The version that a call reaches, which must really be loaded; None if it fails."""
        try:
            route = self.route(label, name)
        except ServingError:
            return None
        assert route.host is None or route.instance in self.controller.fleet.hosts[route.host].specs
        return route.version

    def model(self):
        return self.controller.model("m")

    def view(self):
        return view.describe(self.model(), self.controller.entries["m"].warnings, self.now)

    def history(self):
        return [event.what for event in self.model().record.history]

    def states(self):
        return {each.version: each.state for each in self.controller.table.models["m"].statuses}

    def available(self):
        return set(self.controller.table.models["m"].versions)

    def replicas(self):
        return sorted(host.count for host in self.controller.fleet.hosts.values())
