"""What an operator can decide, as changes to a model's Record."""

from typing import Literal

from serving.config.base import Section
from serving.config.models import Name, Traffic, Version
from serving.errors import Code, ServingError, invalid, unusable
from serving.lifecycle import policy, rollout
from serving.lifecycle.record import LabelDecision, Record, Rejection, SplitDecision
from serving.lifecycle.state import Listing, Model

MAX_DELETED_REJECTIONS = 100


class Decision(Section):
    action: Literal["label", "split", "promote", "rollback"]
    label: Name | None = None
    version: Version | None = None
    shares: Traffic = {}
    reason: str = ""


def complete(model: Model, decision: Decision) -> Decision:
    """Check a decision, and fill in the version that it leaves out."""
    assert model.record
    record, version = model.record, decision.version
    if decision.action == "split":
        if model.config.rollout:
            raise unusable("A model with `rollout` divides its own traffic.")
        for key in decision.shares:
            if key.isdecimal():
                _check_version(model, int(key))
            elif key not in policy.label_targets(model):
                raise invalid(f"{key!r} is neither a version nor a label.")
        if decision.shares and not sum(decision.shares.values()):
            raise invalid("The shares add up to 0.")
        return decision
    if decision.action == "label" and decision.label is None:
        raise invalid("Name the label.")
    if version is None and decision.action == "promote":
        if not record.trial:
            raise unusable("No rollout is under way. Name the version to promote.")
        version = record.trial.version
    if version is None and decision.action == "rollback":
        version = _version_before(model, record)
    if version is not None:
        _check_version(model, version)
    if (
        decision.action != "label"
        and model.config.shadow
        and model.config.shadow.version == version
    ):
        raise unusable(f"Version {version} is the shadow. Take `shadow` out of the config first.")
    return decision.model_copy(update={"version": version})


def _version_before(model: Model, record: Record) -> int:
    if record.trial and record.promoted is not None:
        return record.promoted
    if model.default is None:
        raise unusable("No version is serving. Name the version to go back to.")
    good = (model.listing.folders.keys() | model.serving.keys()) - policy.rejected(model, record)
    earlier = [v for v in good if v < model.default and not model.problem(v)]
    if not earlier:
        raise unusable(f"There is no good version before {model.default}.")
    return record.previous if record.previous in earlier else max(earlier)


def _check_version(model: Model, version: int) -> None:
    if version not in model.listing.folders and version not in model.serving:
        raise ServingError(Code.NOT_FOUND, f"{model.config.name} has no version {version}.")
    if problem := model.problem(version):
        raise unusable(f"Version {version} cannot serve: {problem}")


def apply(model: Model, record: Record, decision: Decision, now: float) -> None:
    """`decision` has been through `complete`."""
    config, version, label = model.config, decision.version, decision.label or ""
    why = decision.reason[:1000] or "an operator asked"
    if decision.action == "split":
        record.split = SplitDecision(decision.shares, config.traffic) if decision.shares else None
        shares = ", ".join(f"{key}={share:g}" for key, share in decision.shares.items())
        record.note(now, f"traffic is {shares or 'as configured'}", why)
    elif version is None:
        record.labels.pop(label, None)
        record.note(now, f"label {label} is as configured", why)
    elif decision.action == "label":
        record.labels[label] = LabelDecision(version, config.version_labels.get(label))
        record.note(now, f"label {label} names version {version}", why)
    else:
        for newer in (model.listing.folders.keys() | model.serving.keys()) - record.rejected.keys():
            if newer > version:
                record.rejected[newer] = Rejection(f"rolled back: {why}", now)
        rollout.promote(record, version, now)
        if config.traffic or record.split:
            record.split = SplitDecision({}, config.traffic)
        done = "rolled back to" if decision.action == "rollback" else "promoted"
        record.note(now, f"{done} version {version}", why)


def published_in_vain(model: Model, listing: Listing) -> list[int]:
    """Versions that were rolled back and deleted, and that `listing` has again.

    They stay out: the same bad files may only have been copied anew.
    """
    before = model.listing.folders
    rejected = model.record.rejected if model.record and before else {}
    back = listing.folders.keys() - before.keys()
    return [v for v, each in rejected.items() if v in back and each.fingerprint is None]


def expire(model: Model, record: Record, now: float) -> None:
    """A decision holds until the config changes the same field."""
    config = model.config
    if model.listing.folders:
        deleted = sorted(record.rejected.keys() - model.listing.folders.keys())
        for version in deleted[:-MAX_DELETED_REJECTIONS]:
            del record.rejected[version]
    for label, decision in list(record.labels.items()):
        if config.version_labels.get(label) != decision.configured:
            del record.labels[label]
            record.note(now, f"label {label} is as configured", "the config changed it")
    if record.split and record.split.configured != config.traffic:
        record.split = None
        record.note(now, "traffic is as configured", "the config changed it")
