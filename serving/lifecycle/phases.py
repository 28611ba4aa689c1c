"""Takes an instance through its phases, from the start of its load to the end of its process."""

import logging

from serving.core.specs import Info, LoadError, Spec
from serving.errors import Code
from serving.lifecycle import capacity, explain, placement
from serving.lifecycle.effects import CountLoad, Effect, Log, Recycle, Scan
from serving.lifecycle.state import Failure, Instance, Model, Phase
from serving.storage import local_path

MAX_DRAIN_SECONDS = 600.0
_MAX_RETRY_SECONDS = 600.0


def start(model: Model, spec: Spec, aspired: int, now: float, effects: list[Effect]) -> Model:
    around, status = model.observed.around, model.status
    shared = not _outgrows_sharing(model, spec) and placement.may_share(
        spec, model.config, model.server, max(around.version_count, aspired)
    )
    instance = Instance(
        id=f"{around.unique}.{len(status.instances)}",
        spec=spec,
        since=now,
        shared=shared and spec.version not in status.isolated,
        replicas=max(model.incumbent.replicas, 1) if model.incumbent else 1,
    )
    effects.append(Log(spec, f"loading from {spec.shown_path}"))
    return model.with_instance(instance)


def _outgrows_sharing(model: Model, spec: Spec) -> bool:
    return model.observed.busy and spec.isolation is None


def unload(model: Model, instance: Instance, now: float) -> Model:
    if instance.phase is not Phase.READY:
        return _stop(model, instance, now)
    serial = model.observed.around.next_serial
    return model.with_instance(instance, phase=Phase.DRAINING, since=now, serial=serial)


def advance(model: Model, instance: Instance, now: float, effects: list[Effect]) -> Model:
    """Move an instance to its next phase, if that is due."""
    spec, running = instance.spec, model.running(instance)
    if instance.phase is Phase.STOPPING:
        if not running.gone:
            return model
        if spec.version in model.status.ended and spec.version not in model.serving:
            effects.append(Log(spec, "unloaded"))
        others = {k: each for k, each in model.status.instances.items() if k != instance.id}
        return model.changed(instances=others)
    if instance.phase is Phase.DRAINING:
        drained = model.is_idle(instance) or now - instance.since > MAX_DRAIN_SECONDS
        return _stop(model, instance, now) if drained else model
    if running.culprit and instance.shared:
        text = "may have crashed a shared replica, and moves to its own"
        effects.append(Log(spec, text, logging.WARNING))
        return _isolate(model, instance, now)
    if running.error and not (instance.phase is Phase.READY and running.holders):
        return _fail(model, instance, running.error, now, effects)
    if instance.phase is Phase.LOADING:
        return _watch_load(model, instance, now, effects)
    if instance.phase is Phase.LOADED:
        return _watch_files(model, instance, now, effects)
    return _watch_health(model, instance, effects)


def _watch_load(model: Model, instance: Instance, now: float, effects: list[Effect]) -> Model:
    spec, running = instance.spec, model.running(instance)
    info, timeout = running.info, model.server.load_timeout_seconds
    if info and (problem := _lost_signature(model, info)):
        return _fail(model, instance, LoadError(Code.FAILED_PRECONDITION, problem), now, effects)
    if info and info.device == "CPU" and running.reservation.gpus and not running.spread_gpus:
        error = LoadError(Code.FAILED_PRECONDITION, f"It was given a GPU. {explain.GPU_UNUSABLE}")
        return _fail(model, instance, error, now, effects)
    if info and info.stateful and instance.shared:
        return _isolate(model, instance, now)  # A shared replica may be replaced at any time.
    if info and capacity.is_warm_enough(model, instance, now):
        text = f"warm after {info.load_seconds + info.warmup_seconds:.1f} s"
        effects += Log(spec, f"{text}; {info.note}" if info.note else text), Scan()
        return model.with_instance(instance, phase=Phase.LOADED, since=now, info=info)
    if running.began_at is not None and now - running.began_at > timeout:
        if instance.shared and running.host:
            effects.append(Recycle(running.host, "a load in it never ended"))
            model = model.changed(isolated=model.status.isolated | {spec.version})
        message = f"It was still loading after {timeout:g} s (--load_timeout_seconds)."
        error = LoadError(Code.DEADLINE_EXCEEDED, message, passing=True)
        return _fail(model, instance, error, now, effects)
    return model


def _lost_signature(model: Model, info: Info) -> str:
    """A signature that can never run must not take over from one that can."""
    serving = model.incumbent and model.incumbent.info
    for name, old in serving.signatures.items() if serving else ():
        if name in info.signatures and info.signatures[name].problem and not old.problem:
            return f"The signature {name} can never run. {info.signatures[name].problem}"
    return ""


def _watch_files(model: Model, instance: Instance, now: float, effects: list[Effect]) -> Model:
    """It is ready once a new listing shows that no file changed while it loaded."""
    assert instance.info
    spec, listing = instance.spec, model.listing
    # A download is checked as it ends, so a store that is away need not be asked again.
    staged = listing.problem and not local_path(spec.base_path)
    if not ((staged or listing.checked_at >= instance.since) and model.is_current(spec)):
        return model
    effects.append(CountLoad(spec, instance.info.load_seconds))
    failures = {v: each for v, each in model.status.failures.items() if v != spec.version}
    model = model.changed(failures=failures)
    return model.with_instance(instance, phase=Phase.READY, since=now, busy_at=now)


def _watch_health(model: Model, instance: Instance, effects: list[Effect]) -> Model:
    spec, running, stale = instance.spec, model.running(instance), instance.stale
    for name in running.mixing - instance.mixing:
        text = f"a batch of {name} differed from its calls run alone, so they are not joined"
        effects.append(Log(spec, text, logging.WARNING))
    # State is given up only when no thread is left to use it.
    if running.stuck.share >= (1 if instance.stateful else 0.5) and not stale:
        lost = ", and its state is lost" * instance.stateful
        text = f"{running.stuck.runs} runs do not end, so its replicas are replaced{lost}"
        effects.append(Log(spec, text, logging.ERROR))
        stale = True
        if instance.shared and running.host:
            effects.append(Recycle(running.host, "it has runs that do not end"))
            model = model.changed(isolated=model.status.isolated | {spec.version})
    if instance.shared and _outgrows_sharing(model, spec) and not stale:
        effects.append(Log(spec, "is busy, and moves to a replica of its own"))
        stale = True
    stale |= running.closed or (running.outdated and not instance.stateful)
    return model.with_instance(instance, stale=stale, mixing=instance.mixing | running.mixing)


def _fail(
    model: Model, instance: Instance, error: LoadError, now: float, effects: list[Effect]
) -> Model:
    spec, server = instance.spec, model.server
    before = model.failure(spec.version)
    count = before.count + 1 if before else 1
    wait, retries = server.load_retry_interval_micros / 1e6, server.max_num_load_retries
    beyond = count - retries if retries >= 0 else 0
    if beyond > 0:
        wait = max(wait, min(max(wait, 1) * 2 ** min(beyond - 1, 10), _MAX_RETRY_SECONDS))
    retry_at = now + wait if beyond <= 0 or error.passing else None
    then = f"Next try in {wait:g} s." if retry_at else "It loads again when its files change."
    effects.append(Log(spec, f"failed to load: {error.message} {then}", logging.ERROR))
    effects += CountLoad(spec, None), Scan()
    failure = Failure(spec, error, now, count, retry_at, spent=beyond > 0)
    model = model.changed(failures=model.status.failures | {spec.version: failure})
    return _stop(model, instance, now)


def _isolate(model: Model, instance: Instance, now: float) -> Model:
    """A ready one moves at once, so that its calls wait and cannot crash the shared one again."""
    model = model.changed(isolated=model.status.isolated | {instance.spec.version})
    if instance.phase is Phase.READY:
        return model.with_instance(instance, shared=False)
    return _stop(model, instance, now)


def _stop(model: Model, instance: Instance, now: float) -> Model:
    return model.with_instance(instance, phase=Phase.STOPPING, since=now)
