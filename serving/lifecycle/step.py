"""One model's next status, from what is wanted and what has been seen. No I/O and no clock."""

from typing import NamedTuple

from serving.core.record import SHADOW, Record
from serving.lifecycle import capacity, phases, policy
from serving.lifecycle.effects import EditRecord, Effect, Log, Place, Scan
from serving.lifecycle.reconcile import reconcile
from serving.lifecycle.rollout import stages
from serving.lifecycle.state import Desired, Model, Observed, Phase, Status, Trying

MAX_ENDED = 20
_SOON_SECONDS = 0.25


class Step(NamedTuple):
    status: Status
    effects: list[Effect]
    next_time: float | None  # When to step again, even if nothing new is seen.


def step(desired: Desired, observed: Observed, now: float) -> Step:
    model, effects = Model(desired, observed), list[Effect]()
    for key in observed.status.instances:
        model = phases.advance(model, model.status.instances[key], now, effects)
    if record := Record() if desired.removed else model.record:
        model = _follow_plan(model, record, now, effects)
        model = _divide_traffic(model, record)
        if not (desired.removed or desired.shard_of):
            effects += map(EditRecord, stages.edits(model, record, now))
    model = capacity.adjust(model, now)
    effects.append(Place(capacity.placements(model)))
    return Step(model.status, effects, _next_time(model, now))


def _follow_plan(model: Model, record: Record, now: float, effects: list[Effect]) -> Model:
    plan, before = reconcile(model, record, now), model.status
    for instance in plan.unload:
        model = phases.unload(model, instance, now)
    for spec in plan.load:
        model = phases.start(model, spec, len(plan.aspired), now, effects)
    for version, instance in plan.serving.items():
        if before.serving.get(version) != instance.id:
            model = model.with_instance(instance, serial=model.observed.around.next_serial)
            effects.append(Log(instance.spec, "available"))
        elif not instance.announced and model.observed.around.gateway_serial >= instance.serial:
            model = model.with_instance(instance, announced=True)
    if set(plan.aspired) - set(before.aspired) - model.listing.found.keys():
        effects.append(Scan())
    gone = [version for version in before.serving if version not in plan.serving]
    return model.changed(
        aspired=plan.aspired,
        serving={version: instance.id for version, instance in plan.serving.items()},
        default=plan.default,
        labels=plan.labels,
        candidate_version=plan.candidate_version,
        candidate=plan.candidate and plan.candidate.id,
        ended=(*[v for v in before.ended if v not in gone], *gone)[-MAX_ENDED:],
        failures={v: each for v, each in before.failures.items() if v in model.listing.folders},
    )


def _divide_traffic(model: Model, record: Record) -> Model:
    config, candidate, trying = model.config, model.candidate, None
    if config.rollout and candidate and (trial := stages.trial_of(record, candidate)):
        rate = config.rollout.shadow_rate if trial.stage == SHADOW else 0.0
        trying = Trying(candidate.id, trial.stage, rate, stages.share(trial.stage, config.rollout))
        if trying != model.status.trying:
            model = model.with_instance(candidate, serial=model.observed.around.next_serial)
    elif config.shadow and config.shadow.version in model.serving:
        trying = Trying(model.serving[config.shadow.version].id, SHADOW, config.shadow.rate)
    return model.changed(shares=policy.shares(model), trying=trying)


def _next_time(model: Model, now: float) -> float | None:
    status, config = model.status, model.config
    if any(each.phase is not Phase.READY for each in status.instances.values()):
        return now + _SOON_SECONDS
    if model.desired.removed:
        return None
    unfinished = any(
        not each.announced or len(model.running(each).holders) < each.replicas
        for each in model.serving.values()
    )
    if unfinished or config.rollout or config.replicas:
        return now + _SOON_SECONDS
    if any(each.replicas > 1 or model.running(each).room for each in model.serving.values()):
        return now + 1
    retries = [each.retry_at for each in status.failures.values() if each.retry_at is not None]
    return max(min(retries), now + _SOON_SECONDS) if retries else None
