"""Moves a candidate through its stages, as edits to the model's record."""

from collections.abc import Iterator
from functools import partial

from serving.config.models import Rollout
from serving.core.evidence import Evidence
from serving.core.record import SHADOW, WARM, Edit, Record, Rejection, Trial
from serving.core.specs import Spec
from serving.lifecycle import decisions, policy
from serving.lifecycle.rollout import verdict
from serving.lifecycle.rollout.verdict import Outcome, Verdict
from serving.lifecycle.state import Instance, Model


def stage_name(stage: int, settings: Rollout) -> str:
    if stage <= SHADOW:
        return "warm" if stage == WARM else "shadow"
    return f"canary {share(stage, settings) * 100:g}%"


def share(stage: int, settings: Rollout) -> float:
    steps = settings.steps[: max(stage - SHADOW, 0)]
    return steps[-1] / 100 if steps else 0.0


def trial_of(record: Record, candidate: Instance) -> Trial | None:
    trial, spec = record.trial, candidate.spec
    same = trial and (trial.version, trial.fingerprint) == (spec.version, spec.fingerprint)
    return trial if same else None


def evidence(model: Model, trial: Trial) -> list[Evidence]:
    """One for each stage so far. That of the present stage is stored only when it ends."""
    return [*trial.evidence[:-1], Evidence.total([trial.evidence[-1], model.observed.evidence])]


def judge(model: Model, trial: Trial, now: float) -> Verdict:
    settings, candidate, incumbent = model.config.rollout, model.candidate, model.incumbent
    assert settings and candidate and candidate.info and incumbent and incumbent.info
    if why := verdict.incompatibility(incumbent.info.signature_defs, candidate.info.signature_defs):
        return Verdict(Outcome.FAIL, why)
    if trial.stage > WARM:
        return verdict.judge(evidence(model, trial), settings, now - trial.started_at)
    if model.is_idle(candidate):
        return Verdict(Outcome.PASS)
    return Verdict(Outcome.WAIT, "replaying recent calls")


def edits(model: Model, record: Record, now: float) -> Iterator[Edit]:
    yield from decisions.expired(model, record, now)
    if model.incumbent and (edit := _follow_incumbent(model, record, now)):
        yield _unless_overtaken(record, edit)
    elif model.config.rollout and model.incumbent and (edit := _try(model, record, now)):
        yield edit


def _unless_overtaken(seen: Record, edit: Edit) -> Edit:
    """An operator, or another server, may have decided since the record was seen."""

    def position(record: Record) -> object:
        trial = record.trial and (
            record.trial.version,
            record.trial.fingerprint,
            record.trial.stage,
        )
        return record.promoted, record.promoted_fingerprint, trial

    expected = position(seen)
    return lambda record: edit(record) if position(record) == expected else None


def _follow_incumbent(model: Model, record: Record, now: float) -> Edit | None:
    """Keep `promoted` true where a version has come to serve without a rollout."""
    assert model.incumbent
    spec, promoted, guarded = model.incumbent.spec, record.promoted, bool(model.config.rollout)
    if model.has_moved or (promoted is None and not guarded):
        return None
    other_files = (
        spec.version == promoted
        and spec.fingerprint != record.promoted_fingerprint
        and spec == model.spec(spec.version)
    )
    newer = promoted is not None and spec.version > promoted and spec.version not in record.rejected
    lost = guarded and spec.version != promoted and promoted not in model.status.aspired
    if not (other_files or newer or (lost and model.listing.folders)):
        return None

    def adopt(record: Record) -> None:
        if guarded and (lost or (other_files and record.promoted_fingerprint)):
            record.note(now, f"version {spec.version} went live without stages", "no other served")
        if newer and not guarded:
            return decisions.promote(record, spec.version, spec.fingerprint, now)
        record.promoted, record.promoted_fingerprint = spec.version, spec.fingerprint
        record.previous = None if lost else record.previous

    return adopt


def _try(model: Model, record: Record, now: float) -> Edit | None:
    trial, wanted, candidate = record.trial, model.status.candidate_version, model.candidate
    if trial and trial.version != wanted:
        unread = set(model.status.aspired) - model.listing.found.keys()
        if unread or model.listing.problem or not model.listing.folders:
            return None
        return _unless_overtaken(record, partial(_end, trial, wanted, now))
    if not candidate:
        return None
    if not (trial := trial_of(record, candidate)):
        return _unless_overtaken(record, partial(_begin, model, candidate.spec, now))
    found, seen, settings = judge(model, trial, now), evidence(model, trial), model.config.rollout
    assert settings
    if found.outcome is Outcome.FAIL:
        stage = stage_name(trial.stage, settings)
        return partial(_reject, trial, Rejection(found.why, now, trial.fingerprint, seen), stage)
    if found.outcome is Outcome.UNMEASURED and trial.stage > SHADOW:
        return _unless_overtaken(record, partial(_enter, SHADOW, seen[:SHADOW], settings, now))
    if found.outcome is not Outcome.PASS:
        return None
    if trial.stage < SHADOW + len(settings.steps):
        return _unless_overtaken(record, partial(_enter, trial.stage + 1, seen, settings, now))
    return _unless_overtaken(record, partial(_pass, candidate.spec, _skipped(model, record), now))


def _begin(model: Model, spec: Spec, now: float, record: Record) -> None:
    if spec.version in policy.rejected(model, record):
        return
    why = "it has new files" if spec.version in model.serving else ""
    record.rejected.pop(spec.version, None)
    record.trial = Trial(spec.version, spec.fingerprint, WARM, now, [Evidence()])
    why = f"it is at {spec.shown_path}" if model.has_moved else why
    record.note(now, f"version {spec.version} is a candidate", why)


def _end(trial: Trial, successor: int | None, now: float, record: Record) -> None:
    why = "it is not wanted any more"
    if successor is not None and successor > trial.version:
        why = f"version {successor} superseded it"
        record.rejected[trial.version] = Rejection(why, now, trial.fingerprint)
    record.trial = None
    record.note(now, f"the rollout of version {trial.version} ended", why)


def _reject(trial: Trial, rejection: Rejection, stage: str, record: Record) -> None:
    """It stands whatever else has happened, unless these very files have been promoted."""
    files = trial.version, trial.fingerprint
    if (record.promoted, record.promoted_fingerprint) == files:
        return
    record.rejected.setdefault(trial.version, rejection)
    record.note(rejection.at, f"version {trial.version} was rejected in {stage}", rejection.reason)
    if record.trial and (record.trial.version, record.trial.fingerprint) == files:
        record.trial = None


def _enter(stage: int, seen: list[Evidence], settings: Rollout, now: float, record: Record) -> None:
    assert record.trial
    record.trial.stage, record.trial.started_at = stage, now
    record.trial.evidence = [*seen, Evidence()]
    record.note(now, f"version {record.trial.version} entered {stage_name(stage, settings)}")


def _skipped(model: Model, record: Record) -> list[int]:
    """The untried versions below the candidate that the policy does not ask for."""
    folders, candidate = model.listing.folders, model.status.candidate_version or 0
    asked = policy.select(model.config.model_version_policy, folders, lambda v: v <= candidate)
    below = (v for v in folders if v < candidate and v not in asked and not model.has_moved)
    return [v for v in below if v != record.promoted and policy.is_untried(model, record, v)]


def _pass(spec: Spec, skipped: list[int], now: float, record: Record) -> None:
    for version in skipped:
        record.rejected.setdefault(version, Rejection(f"version {spec.version} superseded it", now))
    decisions.promote(record, spec.version, spec.fingerprint, now)
    record.note(now, f"version {spec.version} was promoted", "it passed every stage")
