"""Takes an instance through its phases, from the start of its load to the end of its process."""

import logging
from dataclasses import dataclass

from serving.config.server import ServerConfig
from serving.errors import Code
from serving.lifecycle import capacity, explain
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.journal import Journal
from serving.lifecycle.state import Failure, Host, Info, Instance, Mishap, Model, Phase, Spec
from serving.lifecycle.table import Stuck

MAX_DRAIN_SECONDS = 600.0


@dataclass(frozen=True)
class Phases:
    """Of one model's instances, at one moment."""

    model: Model
    fleet: Fleet
    journal: Journal
    config: ServerConfig
    now: float

    def start(self, spec: Spec, crowd: int) -> None:
        instance = Instance(self.fleet.new_name("instance"), spec, self.now, progress_at=self.now)
        self.model.instances[instance.id] = instance
        capacity.start(self.model, instance, self.fleet, self.config, crowd)
        self.journal.say_of_version(spec, f"loading from {explain.path(spec)}")

    def advance(self, instance: Instance) -> None:
        """To its next phase, if that is due."""
        model, spec = self.model, instance.spec
        if instance.phase is Phase.LOADING:
            self._watch_load(instance)
        elif instance.phase is Phase.LOADED:
            if model.listing.checked_at >= instance.since and model.is_current(spec):
                self._make_ready(instance)
        elif instance.phase is Phase.DRAINING:
            if self.fleet.is_idle(instance) or self.now - instance.since > MAX_DRAIN_SECONDS:
                self._stop(instance)
        elif instance.phase is Phase.STOPPING and self.fleet.is_gone(instance):
            del model.instances[instance.id]
            if spec.version in model.ended and spec.version not in model.serving:
                self.journal.say_of_version(spec, "unloaded")

    def _watch_load(self, instance: Instance) -> None:
        spec, info, timeout = instance.spec, instance.info, self.config.load_timeout_seconds
        if info and (problem := self._lost_signature(info)):
            self.fail(instance, Mishap(Code.FAILED_PRECONDITION, problem))
        elif info and info.stateful and self.fleet.hosts[instance.host or ""].shared:
            self.model.isolated.add(spec.version)  # A shared replica may be replaced at any time.
            self._stop(instance)
        elif info and capacity.is_warm_enough(self.model, instance, self.fleet, self.now):
            instance.phase, instance.since = Phase.LOADED, self.now
            self.journal.to_scan.add(spec.model)
            text = f"warm after {info.load_seconds + info.warmup_seconds:.1f} s"
            self.journal.say_of_version(spec, f"{text}; {info.note}" if info.note else text)
        elif instance.began is not None and self.now - instance.began > timeout:
            host = self.fleet.hosts[instance.host or ""]
            if host.shared:
                self.model.isolated.add(spec.version)
                recycle(host, self.journal, "a load in it never ended")
            message = f"It was still loading after {timeout:g} s (--load_timeout_seconds)."
            self.fail(instance, Mishap(Code.DEADLINE_EXCEEDED, message))

    def _lost_signature(self, info: Info) -> str:
        """A signature that can never run must not take over from one that can."""
        model = self.model
        serving = model.serving[model.default].info if model.default in model.serving else None
        for name, old in serving.signatures.items() if serving else ():
            if name in info.signatures and info.signatures[name].problem and not old.problem:
                return f"The signature {name} can never run. {info.signatures[name].problem}"
        return ""

    def _make_ready(self, instance: Instance) -> None:
        assert instance.info
        instance.phase, instance.since, instance.busy_at = Phase.READY, self.now, self.now
        self.model.failures.pop(instance.spec.version, None)
        self.journal.count_load(explain.path(instance.spec), instance.info.load_seconds)

    def unload(self, instance: Instance, serial: int) -> None:
        """`serial` is that of the first routing table without it."""
        if instance.phase is Phase.READY:
            instance.phase, instance.since, instance.serial = Phase.DRAINING, self.now, serial
        else:
            self._stop(instance)

    def fail(self, instance: Instance, why: Mishap) -> None:
        if instance.phase in (Phase.DRAINING, Phase.STOPPING):
            return
        spec, wait = instance.spec, self.config.load_retry_interval_micros / 1e6
        before = self.model.failures.get(spec.version)
        count = before.count + 1 if before and before is self.model.failure(spec.version) else 1
        retry_at = self.now + wait if count <= self.config.max_num_load_retries else None
        failure = Failure(spec, why.code, why.message, count, retry_at, why.warmup_seconds)
        self.model.failures[spec.version] = failure
        self.journal.count_load(explain.path(spec), None)
        then = f"Next try in {wait:g} s." if retry_at else "It loads again when its files change."
        self.journal.say_of_version(spec, f"failed to load: {why.message} {then}", logging.ERROR)
        self._stop(instance)
        self.journal.to_step.add(spec.model)
        self.journal.to_scan.add(spec.model)

    def isolate(self, instance: Instance) -> None:
        spec = instance.spec
        if spec.version not in self.model.isolated:
            text = "may have crashed a shared replica, and moves to its own"
            self.journal.say_of_version(spec, text, logging.WARNING)
        self.model.isolated.add(spec.version)
        if instance.phase is Phase.READY:
            # At once, so that its calls wait for the new process and cannot crash the old again.
            self.fleet.release(instance)
            self.fleet.place(instance, False, self.config)
        elif instance.phase in (Phase.LOADING, Phase.LOADED):
            self._stop(instance)
        self.journal.to_step.add(spec.model)

    def note_stuck_runs(self, instance: Instance, stuck: Stuck) -> None:
        """Replace a replica that has lost half of its threads, or all if it holds state."""
        instance.stuck_runs = stuck.runs
        share = 1.0 if instance.stateful else 0.5
        if stuck.share < share or instance.stale or instance.phase is not Phase.READY:
            return
        text = (
            f"{stuck.runs} runs have not ended, and cannot be cancelled. Its replicas are replaced"
        )
        lost = ", and its state with them" * instance.stateful
        self.journal.say_of_version(instance.spec, f"{text}{lost}.", logging.ERROR)
        instance.stale = True
        if (host := self.fleet.hosts.get(instance.host or "")) and host.shared:
            self.model.isolated.add(instance.spec.version)
            recycle(host, self.journal, "it has runs that never end")

    def _stop(self, instance: Instance) -> None:
        instance.phase, instance.since = Phase.STOPPING, self.now
        self.fleet.release(instance)


def recycle(host: Host, journal: Journal, why: str) -> None:
    """Each of its versions loads elsewhere, and takes over as in a swap."""
    host.closed = True
    journal.say(f"Replacing a shared replica: {why}", logging.WARNING)
    journal.to_step |= {spec.model for spec in host.specs.values()}
