"""Moves a candidate through its stages, by writing in the model's Record."""

from serving.config.models import Rollout
from serving.lifecycle import verdict
from serving.lifecycle.evidence import Evidence
from serving.lifecycle.record import SHADOW, WARM, Record, Rejection, Trial
from serving.lifecycle.state import Instance, Model


def stage_name(stage: int, settings: Rollout) -> str:
    if stage <= SHADOW:
        return "warm" if stage == WARM else "shadow"
    return f"canary {share(stage, settings) * 100:g}%"


def share(stage: int, settings: Rollout) -> float:
    steps = settings.steps[: max(stage - SHADOW, 0)]
    return steps[-1] / 100 if steps else 0.0


def promote(record: Record, version: int, now: float) -> None:
    if record.promoted != version:
        record.previous, record.promoted, record.promoted_at = record.promoted, version, now
    record.rejected.pop(version, None)
    record.trial = None


def advance(model: Model, record: Record, warm: bool, now: float) -> None:
    """`warm`: the gateways have replayed their recent calls on the candidate."""
    settings, default, candidate = model.config.rollout, model.default, model.candidate
    model.waiting = ""
    if settings is None:
        record.trial = None
        newer = record.promoted is not None and default is not None and default > record.promoted
        if newer and default is not None and default not in record.rejected:
            promote(record, default, now)
    elif default is None:
        return
    elif record.promoted is None or (
        record.promoted not in model.aspired and default != record.promoted
    ):
        record.promoted, record.previous = default, None
        record.note(now, f"version {default} went live without stages", "no other could serve")
    elif default > record.promoted and default not in record.rejected:
        record.promoted = default
    elif candidate:
        _try(model, record, settings, candidate, model.serving[default], warm, now)
    elif record.trial and model.listing.folders and record.trial.version not in model.aspired:
        record.note(
            now, f"the rollout of version {record.trial.version} ended", "it is not wanted any more"
        )
        record.trial = None


def add_evidence(model: Model, instance_id: str, stage: int, evidence: Evidence) -> None:
    """To the trial or the shadow that it is about, if that is this model's."""
    trial, candidate = model.record and model.record.trial, model.candidate
    if trial and candidate and (instance_id, stage) == (candidate.id, trial.stage):
        trial.evidence[-1].add(evidence)
    elif model.config.shadow and instance_id in model.instances:
        if not model.shadowed or model.shadowed[0] != instance_id:
            model.shadowed = instance_id, Evidence()
        model.shadowed[1].add(evidence)


def _try(
    model: Model,
    record: Record,
    settings: Rollout,
    candidate: Instance,
    serving: Instance,
    warm: bool,
    now: float,
) -> None:
    assert candidate.info and serving.info
    version, fingerprint, trial = candidate.spec.version, candidate.spec.fingerprint, record.trial
    if not trial or (trial.version, trial.fingerprint) != (version, fingerprint):
        record.rejected.pop(version, None)
        trial = record.trial = Trial(version, fingerprint, WARM, now, [Evidence()])
        record.note(now, f"version {version} is a candidate")
        warm = False
    if problem := verdict.incompatibility(
        serving.info.signature_defs, candidate.info.signature_defs
    ):
        found = verdict.Verdict("fail", problem)
    elif trial.stage == WARM:
        found = (
            verdict.Verdict("pass") if warm else verdict.Verdict("wait", "replaying recent calls")
        )
    else:
        found = verdict.judge(trial.evidence, settings, now - trial.started_at)
    if found.outcome == "wait":
        model.waiting = found.why
    elif found.outcome == "fail":
        record.rejected[version] = Rejection(found.why, now, fingerprint, trial.evidence)
        record.note(
            now, f"version {version} was rejected in {stage_name(trial.stage, settings)}", found.why
        )
        record.trial = None
    elif trial.stage < SHADOW + len(settings.steps):
        trial.stage, trial.started_at = trial.stage + 1, now
        trial.evidence.append(Evidence())
        record.note(now, f"version {version} entered {stage_name(trial.stage, settings)}")
    else:
        promote(record, version, now)
        record.note(now, f"version {version} was promoted", "it passed every stage")
