"""The aspired versions of a model: its policy's, and those that something else keeps loaded."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from serving.config.models import Policy
from serving.lifecycle.record import Record
from serving.lifecycle.state import Model


@dataclass(frozen=True)
class Aspired:
    by_policy: list[int]  # Highest first. These take unversioned traffic.
    pinned: set[int]
    candidate: int | None
    withheld: set[int]  # Rejected, or yet to pass a rollout.
    stand_ins: list[int]  # May take unversioned traffic while none of the policy's can.

    def all(self) -> set[int]:
        return {*self.by_policy, *self.pinned} | (
            {self.candidate} if self.candidate is not None else set()
        )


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
    shares: dict[int, float] = {}
    for key, share in (decided.shares if decided else model.config.traffic).items():
        version = int(key) if key.isdecimal() else labels.get(key)
        if version is not None:
            shares[version] = shares.get(version, 0) + share
    return shares


def rejected(model: Model, record: Record) -> set[int]:
    def holds(version: int, fingerprint: str | None) -> bool:
        found = model.listing.found.get(version)
        return (
            fingerprint is None
            or not found
            or bool(found.problem)
            or fingerprint in (found.fingerprint, found.format_1_fingerprint)
        )

    return {
        version for version, each in record.rejected.items() if holds(version, each.fingerprint)
    }


def aspire(model: Model, record: Record, ready: Collection[int], now: float) -> Aspired:
    config, folders = model.config, model.listing.folders

    def is_good(version: int) -> bool:
        found = model.listing.found.get(version)
        return version in ready or not (found and (found.problem or model.failure(version)))

    out, shadow = rejected(model, record), {config.shadow.version} if config.shadow else set()
    # An operator may go back to a version that is still loaded, though its folder is gone.
    kept = {v for v in ready if v == record.promoted and any(each > v for each in out)}
    offered = (folders.keys() | kept) - out - shadow
    by_policy = select(config.model_version_policy, offered, is_good)
    labels = label_targets(model)
    pinned = {*labels.values(), *traffic(model, labels), *shadow}
    # A version that was rolled back still answers to a label. One that failed its rollout does not.
    withheld = {
        v for v in out if v not in pinned or (config.rollout and record.rejected[v].fingerprint)
    }
    pinned -= withheld
    candidate, promoted = None, record.promoted
    if promoted is not None and (config.rollout or (out and not by_policy)):
        passed = select(config.model_version_policy, [v for v in offered if v <= promoted], is_good)
        if not passed and promoted in offered:
            passed = [promoted]
        if any(map(is_good, passed)) or model.default in ready:
            untried = [version for version in by_policy if version > promoted]
            candidate = next(filter(is_good, untried), None)
            withheld |= {version for version in folders.keys() - out if version > promoted}
            # Those above the candidate are broken: this keeps their retries going.
            pinned = (pinned - withheld) | {
                v for v in untried if candidate is None or v > candidate
            }
            by_policy = passed
    warm_until = record.promoted_at + (
        config.rollout.keep_previous_seconds if config.rollout else 0
    )
    if record.previous is not None and record.previous not in out and now < warm_until:
        pinned.add(record.previous)
    stand_ins = sorted(pinned - withheld - out - shadow, reverse=True)
    return Aspired(by_policy, pinned, candidate, withheld, stand_ins)
