"""A model as the admin API shows it."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from serving.core.evidence import Evidence, quantile
from serving.core.tensors import Independence, Rows
from serving.errors import redact
from serving.lifecycle import explain, policy, routes
from serving.lifecycle.rollout import stages
from serving.lifecycle.state import Instance, Model, Phase, Running

Json = dict[str, Any]


def describe(model: Model, warnings: Iterable[str], now: float) -> Json:
    record, rollout = model.record, _rollout(model, now)
    overrides = [f"version_labels.{label}" for label in record.labels] if record else []
    shadowed = model.config.shadow and model.status.trying
    versions = sorted(_versions(model, rollout), key=lambda row: row["version"], reverse=True)
    return {
        "name": model.config.name,
        "base_path": redact(model.config.base_path),
        "platform": model.config.model_platform,
        "loaded": True,
        "default_version": model.status.default,
        "versions": versions,
        "labels": model.status.labels,
        "overrides": overrides + (["traffic"] if record and record.split else []),
        "warnings": list(warnings),
        "rollout": rollout,
        "shadow": _evidence([model.observed.evidence]) if shadowed else None,
    }


def describe_unloaded(model: Model, now: float) -> Json:
    """For one that loads on demand, as its files are now."""
    described = describe(model, explain.warnings(model, now), now)
    described["loaded"] = False
    for row in described["versions"]:
        row["state"] = (
            "UNLOADED" if row["state"] == "START" and model.spec(row["version"]) else row["state"]
        )
    return described


def name_only(name: str, problem: str | None) -> Json:
    empty: Json = {
        "default_version": None,
        "versions": [],
        "labels": {},
        "overrides": [],
        "rollout": None,
    }
    return {"name": name, "loaded": False, "warnings": [problem] if problem else [], **empty}


def describe_shard(model: Model) -> Json:
    row = next(_versions(model, None), {})
    return {key: row.get(key) for key in ("state", "reason", "replicas", "memory_bytes")}


def history(model: Model) -> list[Json]:
    return list(msgspec.to_builtins(model.record.history)) if model.record else []


def _rollout(model: Model, now: float) -> Json | None:
    trial, settings = model.record and model.record.trial, model.config.rollout
    if not (trial and settings):
        return None
    running = model.status.trying and model.candidate and model.incumbent
    return {
        "version": trial.version,
        "stage": stages.stage_name(trial.stage, settings),
        "waiting": stages.judge(model, trial, now).why if running else "",
        "evidence": _evidence(stages.evidence(model, trial)),
    }


def _versions(model: Model, rollout: Json | None) -> Iterator[Json]:
    """New files under a number that serves have a row of their own, before that of the old."""
    status, candidate = model.status, model.candidate
    tried = status.trying.share if status.trying and candidate else 0.0
    rejected = policy.rejected(model, model.record) if model.record else set()
    own_rows = set()
    for version in rejected:
        assert model.record
        rejection = model.record.rejected[version]
        if version not in model.serving or rejection.fingerprint:
            own_rows.add(version)
            evidence = {"evidence": _evidence(rejection.evidence)} if rejection.evidence else {}
            yield _row(model, version, "REJECTED", rejection.reason, None, 0) | evidence
    if candidate:
        own_rows.add(version := candidate.spec.version)
        why = rollout["waiting"] if rollout else ""
        yield _row(model, version, "CANDIDATE", why, candidate, tried)
    shares = status.shares or {status.default or 0: float(status.default is not None)}
    starting = {each.spec.version: each for each in model.in_phase(Phase.LOADING, Phase.LOADED)}
    for each in routes.statuses(model):
        if instance := model.serving.get(each.version):
            share = shares.get(each.version, 0) / (sum(shares.values()) or 1) * (1 - tried)
            state = "AVAILABLE" if instance.announced else "LOADING"
            yield _row(model, each.version, state, "", instance, share)
        elif each.version not in own_rows:
            failed = model.failure(each.version) and each.version not in starting
            yield _row(
                model,
                each.version,
                "FAILED" if failed else each.state,
                each.message,
                starting.get(each.version),
                0,
            )


def _row(
    model: Model, version: int, state: str, reason: str, instance: Instance | None, share: float
) -> Json:
    running, info = model.running(instance) if instance else Running(), instance and instance.info
    return {
        "version": version,
        "state": state,
        "reason": reason,
        "share": share,
        "kept_by": explain.reasons(model, version),
        "replicas": [
            {"id": each.replica, "node": each.node, "pid": each.pid, "gpus": each.gpus}
            for each in running.holders
            if not each.leaving
        ],
        "shared": bool(instance and instance.shared),
        "memory_bytes": running.memory,
        "device": info.device if info else "",
        "placement": list(info.placement) if info else [],
        "note": info.note if info else "",
        "signatures": _signatures(instance) if instance else {},
    }


def _signatures(instance: Instance) -> Json:
    seen_mixing = Rows(Independence.MIXED, "a batch differed from its calls run alone")
    views = {}
    for name, each in instance.info.signatures.items() if instance.info else ():
        rows = seen_mixing if name in instance.mixing else each.rows
        views[name] = {
            "rows": rows.verdict.value,
            "why": rows.why,
            "effect": each.effect,
            "takes_bytes": each.takes_bytes,
        }
    return views


def _evidence(parts: Iterable[Evidence]) -> Json:
    whole, outputs = Evidence.total(parts), {}
    for name, seen in whole.outputs.items():
        agreeing, count, _ = seen.agreement()
        outputs[name] = {
            "mismatched_calls": seen.mismatched,
            "largest_difference": seen.largest,
            "mean_difference": seen.total / seen.values if seen.values else None,
            "top1_agreement": agreeing / count if count else None,
        }
    sides = {
        side: {
            **{key: getattr(tally, key) for key in ("calls", "errors", "non_finite")},
            "p99_ms": round(quantile(tally.times, 0.99) * 1e3, 3),
        }
        for side, tally in (("candidate", whole.candidate), ("serving", whole.serving))
    }
    return sides | {"outputs": outputs}
