"""What an operator can decide, as edits to a model's record."""

from collections.abc import Iterator
from functools import partial

from serving.config.decision import Decision
from serving.core.record import Edit, LabelDecision, Record, Rejection, SplitDecision
from serving.errors import Code, ServingError, invalid, unusable
from serving.lifecycle import policy
from serving.lifecycle.state import Model

MAX_DELETED_REJECTIONS = 100


def promote(record: Record, version: int, fingerprint: str | None, now: float) -> None:
    if record.promoted != version:
        record.previous, record.promoted, record.promoted_at = record.promoted, version, now
    record.promoted_fingerprint, record.trial = fingerprint, None
    record.rejected.pop(version, None)


def decide(model: Model, decision: Decision, now: float) -> tuple[Edit, int | None]:
    """Check a decision. Returns its edit, and the version that is then to take the calls."""
    why = decision.reason[:1000] or "an operator asked"
    if decision.action == "split":
        _check_shares(model, decision.shares)
        return partial(_split, model, decision.shares, now, why), None
    if decision.action == "label":
        if decision.label is None:
            raise invalid("Name the label.")
        if decision.version is not None:
            _check_version(model, decision.version)
        return partial(_label, model, decision.label, decision.version, now, why), None
    assert model.record
    trial, version = model.config.rollout and model.record.trial, decision.version
    default = model.status.default
    back = decision.action == "rollback"
    if (
        back
        and trial
        and version in (None, default)
        and (model.has_moved or trial.version == default)
    ):
        return partial(_turn_back, trial.version, trial.fingerprint, now, why), default
    if version is None and not back:
        if not trial:
            raise unusable("No rollout is under way. Name the version to promote.")
        version = trial.version
    if version is None:
        version = default if trial and default is not None else _version_before(model, model.record)
    _check_version(model, version)
    specific = model.config.model_version_policy.specific
    listed = model.listing.folders.keys() & set(specific.versions if specific else ())
    if version not in listed and any(each < version for each in listed):
        raise unusable(f"The version policy does not list version {version}. Add it there first.")
    if model.config.shadow and model.config.shadow.version == version:
        raise unusable(f"Version {version} is the shadow. Take `shadow` out of the config first.")
    return partial(_move, model, version, back, now, why), version


def is_in_effect(model: Model, version: int) -> bool:
    """Whether the calls have gone to the version that a decision chose. Raises if they will not."""
    record, incumbent, trying = model.record, model.incumbent, model.status.trying
    if record is None:
        return False
    chosen = record.promoted_fingerprint if record.promoted == version else None
    if incumbent and incumbent.spec.version == version and not model.status.shares:
        settling = trying and trying.share and not record.trial
        if chosen in (None, incumbent.spec.fingerprint) and not settling:
            return True
    if why := model.files_problem(version):
        raise not_moved(model, version, why)
    if record.promoted != version:
        raise not_moved(model, version, "Another decision came after this one.")
    if version not in model.status.aspired or (
        version in model.serving and model.status.default != version
    ):
        raise not_moved(model, version, "The version policy or the traffic split prefers another.")
    if model.listing.problem and not model.spec(version):
        raise not_moved(model, version, model.listing.problem)
    return False


def not_moved(model: Model, version: int, why: str) -> ServingError:
    still = f"Version {model.status.default} still serves" if model.incumbent else "Nothing serves"
    return unusable(f"{still}, and version {version} takes over when it can. {why}")


def _check_shares(model: Model, shares: dict[str, float]) -> None:
    if model.config.rollout:
        raise unusable("A model with `rollout` divides its own traffic.")
    for key in shares:
        if key.isdecimal():
            _check_version(model, int(key))
        elif key not in policy.label_targets(model):
            raise invalid(f"{key!r} is neither a version nor a label.")
    if shares and not sum(shares.values()):
        raise invalid("The shares add up to 0.")


def _check_version(model: Model, version: int) -> None:
    if version not in model.listing.folders and version not in model.serving:
        raise ServingError(Code.NOT_FOUND, f"{model.config.name} has no version {version}.")
    if problem := model.problem(version):
        raise unusable(f"Version {version} cannot serve: {problem}")


def _version_before(model: Model, record: Record) -> int:
    default = model.status.default
    if default is None:
        raise unusable("No version is serving. Name the version to go back to.")
    # The last rollback has not taken hold yet, and asking again must not go further back.
    if default in record.rejected and record.promoted is not None and record.promoted < default:
        return record.promoted
    good = (model.listing.folders.keys() | model.serving.keys()) - policy.rejected(model, record)
    earlier = [v for v in good if v < default and not model.problem(v)]
    if not earlier:
        raise unusable(f"There is no good version before {default}.")
    return record.previous if record.previous in earlier else max(earlier)


def _split(model: Model, shares: dict[str, float], now: float, why: str, record: Record) -> None:
    record.split = SplitDecision(shares, model.config.traffic) if shares else None
    text = ", ".join(f"{key}={share:g}" for key, share in shares.items())
    record.note(now, f"traffic is {text or 'as configured'}", why)


def _label(
    model: Model, label: str, version: int | None, now: float, why: str, record: Record
) -> None:
    if version is None:
        record.labels.pop(label, None)
        record.note(now, f"label {label} is as configured", why)
    else:
        record.labels[label] = LabelDecision(version, model.config.version_labels.get(label))
        record.note(now, f"label {label} names version {version}", why)


def _turn_back(version: int, fingerprint: str, now: float, why: str, record: Record) -> None:
    """End a rollout whose candidate cannot be told from the incumbent by its number."""
    record.rejected[version] = Rejection(f"rolled back: {why}", now, fingerprint)
    record.trial = None
    record.note(now, f"the rollout of version {version} ended", why)


def _move(model: Model, version: int, back: bool, now: float, why: str, record: Record) -> None:
    for newer in model.listing.folders.keys() | model.serving.keys():
        if newer > version:
            old = record.rejected.get(newer)
            if not old or newer in model.serving or newer not in policy.rejected(model, record):
                record.rejected[newer] = Rejection(f"rolled back: {why}", now)
    # A rollback prefers the copy that is loaded, and a promotion the files that are there now.
    loaded, spec = model.serving.get(version), model.spec(version)
    chosen = loaded.spec if loaded and (back or not spec) else spec
    kept = record.rejected.get(version)
    promote(record, version, chosen.fingerprint if chosen else None, now)
    if kept and chosen and kept.fingerprint not in (None, chosen.fingerprint) and chosen != spec:
        record.rejected[version] = kept
    if model.config.traffic or record.split:
        record.split = SplitDecision({}, model.config.traffic)
    record.note(now, f"{'rolled back to' if back else 'promoted'} version {version}", why)


def expired(model: Model, record: Record, now: float) -> Iterator[Edit]:
    """A decision holds until the config changes the same field."""
    config, folders = model.config, model.listing.folders
    deleted = sorted(record.rejected.keys() - folders.keys()) if folders else []
    if forgotten := deleted[:-MAX_DELETED_REJECTIONS]:
        yield partial(_forget, forgotten)
    for label, decision in record.labels.items():
        if config.version_labels.get(label) != decision.configured:
            yield partial(_label, model, label, None, now, "the config changed it")
    if record.split and record.split.configured != config.traffic:
        yield partial(_split, model, {}, now, "the config changed it")


def _forget(versions: list[int], record: Record) -> None:
    for version in versions:
        record.rejected.pop(version, None)
