"""The aspired versions of a model: its policy's, and those that something else keeps loaded."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from serving.config.models import Policy
from serving.core.record import Record
from serving.lifecycle.state import Model


@dataclass(frozen=True)
class Aspired:
    by_policy: list[int]  # Highest first. These take unversioned traffic.
    pinned: set[int]
    candidate: int | None
    withheld: set[int]  # Their present files are rejected, or yet to pass a rollout.
    stand_ins: list[int]  # May take unversioned traffic while none of the policy's can.

    def all(self) -> set[int]:
        candidates = () if self.candidate is None else (self.candidate,)
        return {*self.by_policy, *self.pinned, *candidates}


def select(policy: Policy, versions: Collection[int], is_good: Callable[[int], bool]) -> list[int]:
    """`latest` looks past broken versions, which stay aspired so that they are tried again."""
    newest_first = sorted(versions, reverse=True)
    if policy.specific:
        return [version for version in newest_first if version in policy.specific.versions]
    if policy.all is not None:
        return newest_first
    chosen, left = [], max(policy.latest.num_versions, 1) if policy.latest else 1
    for version in newest_first:
        if not left:
            break
        chosen.append(version)
        left -= is_good(version)
    return chosen


def label_targets(model: Model) -> dict[str, int]:
    decided = model.record.labels if model.record else {}
    return model.config.version_labels | {name: each.version for name, each in decided.items()}


def traffic(model: Model, labels: dict[str, int]) -> dict[int, float]:
    """The shares that the config or an operator asks for, by version."""
    decided = model.record and model.record.split
    asked: dict[int, float] = {}
    for key, share in (decided.shares if decided else model.config.traffic).items():
        version = int(key) if key.isdecimal() else labels.get(key)
        if version is not None:
            asked[version] = asked.get(version, 0) + share
    return asked


def shares(model: Model) -> dict[int, float]:
    """A share whose version is not ready goes to the ready version with the largest share."""
    asked = traffic(model, model.status.labels)
    ready = {version: share for version, share in asked.items() if version in model.serving}
    if not ready:
        return {}
    largest = max(ready, key=lambda version: (ready[version], version))
    ready[largest] += sum(share for version, share in asked.items() if version not in ready)
    return {version: share for version, share in ready.items() if share}


def rejected(model: Model, record: Record) -> set[int]:
    """The versions whose present files, for all that is known, are the rejected ones."""

    def holds(version: int, fingerprint: str | None) -> bool:
        found = model.listing.found.get(version)
        if fingerprint is None or not found or found.problem:
            return True
        return fingerprint in (found.fingerprint, found.format_1_fingerprint)

    return {
        version for version, each in record.rejected.items() if holds(version, each.fingerprint)
    }


def is_untried(model: Model, record: Record, version: int) -> bool:
    """Whether the files that a version has now must pass a rollout before they serve."""
    spec, serving = model.spec(version), model.serving.get(version)
    if spec and serving and spec.fingerprint == serving.spec.fingerprint:
        return False
    if version == record.promoted:
        known = record.promoted_fingerprint
        return bool(model.config.rollout and spec and known not in (None, spec.fingerprint))
    return model.has_moved or (record.promoted is not None and version > record.promoted)


def aspire(model: Model, record: Record, ready: Collection[int], now: float) -> Aspired:
    config, folders, default = model.config, model.listing.folders, model.status.default

    def is_good(version: int) -> bool:
        return version in ready or not model.files_problem(version)

    out, shadow = rejected(model, record), {config.shadow.version} if config.shadow else set()
    # An operator may go back to a version that is still loaded, though its folder is gone.
    kept = {v for v in ready if v == record.promoted and any(each > v for each in out)}
    offered = (folders.keys() | kept) - out - shadow
    by_policy = select(config.model_version_policy, offered, is_good)
    labels = label_targets(model)
    named = {*labels.values(), *traffic(model, labels), *shadow}
    pinned = named | model.observed.parts.kept.keys()
    # A version that was rolled back still answers to a label. One that failed its rollout does not.
    withheld = {
        v for v in out if v not in pinned or (config.rollout and record.rejected[v].fingerprint)
    }
    pinned -= withheld
    candidate = None
    if config.rollout or (out and not by_policy):
        untried = {version for version in offered if is_untried(model, record, version)}
        # The loaded copy of the promoted version goes on, whatever its folder holds now.
        loaded = {v for v in ready if v == record.promoted == default and v in untried | out}
        passed = select(config.model_version_policy, (offered - untried) | loaded, is_good)
        if not passed and record.promoted in offered - untried:
            passed = [v for v in offered if v == record.promoted]
        if any(map(is_good, passed)) or default in ready:
            waiting = [version for version in by_policy if version in untried]
            # With a new base path, what the operator or an earlier rollout chose there comes first.
            if not (model.has_moved and any(map(is_good, passed))):
                candidate = next((v for v in waiting if not model.files_problem(v)), None)
            withheld |= untried
            # Those above the candidate are broken: this keeps their retries going.
            broken = {v for v in waiting if model.files_problem(v)}
            pinned = (pinned - withheld) | {v for v in broken if candidate is None or v > candidate}
            by_policy = passed
    keep_warm = config.rollout.keep_previous_seconds if config.rollout else 0
    if record.previous not in (None, *withheld, *out) and now < record.promoted_at + keep_warm:
        pinned |= {version for version in (record.previous,) if version is not None}
    stand_ins = sorted(
        pinned - withheld - out - shadow - (model.observed.parts.kept.keys() - named), reverse=True
    )
    return Aspired(by_policy, pinned, candidate, withheld, stand_ins)
