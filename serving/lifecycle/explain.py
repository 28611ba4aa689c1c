"""Says what a model serves, and why anything is not serving."""

from collections.abc import Iterator
from typing import Any

import msgspec

from serving.errors import redact
from serving.lifecycle import capacity, policy, rollout, routes
from serving.lifecycle.evidence import Evidence, quantile
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.state import Instance, Model, Phase, Spec
from serving.protocol.signature import Independence, Rows


def path(spec: Spec) -> str:
    return redact(f"{spec.base_path.rstrip('/')}/{spec.folder}")


def warnings(model: Model, fleet: Fleet, now: float) -> Iterator[str]:
    """Each is logged once, so its text holds no figure that keeps changing."""
    listing, specific = model.listing, model.config.model_version_policy.specific
    if listing.problem:
        yield listing.problem + (" What is loaded keeps serving." if model.serving else "")
    for version in model.aspired:
        if (found := listing.found.get(version)) and found.problem:
            growing = found.problem.endswith(" bytes.")
            text = (
                found.problem.partition(" has ")[0] + " is cut short." if growing else found.problem
            )
            state = (
                "has damaged files, and serves from memory"
                if version in model.serving
                else "is not loaded"
            )
            yield f"version {version} {state}: {text}"
    targets = policy.label_targets(model)
    named = {
        *targets.values(),
        *policy.traffic(model, targets),
        *(specific.versions if specific else ()),
    }
    for version in sorted(named - listing.folders.keys()) if listing.folders else ():
        yield f"version {version} is named in the config, but is not in the base path."
    for label, target in targets.items():
        if model.labels.get(label, target) != target:
            yield f"label {label} stays on version {model.labels[label]} until {target} is ready."
    for version, instance in model.serving.items():
        if instance.stuck_runs:
            yield f"version {version} has runs that go on long after their callers have left."
        for name, each in instance.info.signatures.items() if instance.info else ():
            if each.problem:
                yield f"the signature {name} of version {version} can never run. {each.problem}"
    for instance in model.in_phase(Phase.LOADING, Phase.READY):
        if capacity.is_starved(instance, fleet, now):
            asked = fleet.hosts[instance.host or ""].resources.model_dump(exclude_none=True)
            needs = ", ".join(f"{name}: {amount}" for name, amount in asked.items() if amount)
            yield f"version {instance.spec.version} waits for a node with room for {needs}."


def reasons(model: Model, version: int) -> list[str]:
    """Why a version is wanted."""
    labels = policy.label_targets(model)
    found = [
        f"label {name}" for name, target in (labels | model.labels).items() if target == version
    ]
    found += [
        f"label {name}"
        for name in labels
        if labels[name] == version != model.labels.get(name, version)
    ]
    if version in policy.traffic(model, labels):
        found.append("traffic")
    if model.config.shadow and model.config.shadow.version == version:
        found.append("shadow")
    if model.candidate and model.candidate.spec.version == version:
        found.append("candidate")
    return found


def _evidence(evidence: Evidence) -> dict[str, Any]:
    sides = {"candidate": evidence.candidate, "serving": evidence.serving}
    return {
        **{
            side: {
                **{key: getattr(tally, key) for key in ("calls", "errors", "non_finite")},
                "p99_ms": round(quantile(tally.times, 0.99) * 1e3, 3),
            }
            for side, tally in sides.items()
        },
        "outputs": {
            name: {
                "mismatched_calls": seen.mismatched,
                "largest_difference": seen.largest,
                "mean_difference": seen.total / seen.values if seen.values else None,
                "top1_agreement": seen.agreeing_rows / seen.rows if seen.rows else None,
            }
            for name, seen in evidence.outputs.items()
        },
    }


def _total(stages: list[Evidence]) -> dict[str, Any]:
    return _evidence(Evidence.total(stages))


def _signatures(instance: Instance) -> dict[str, dict[str, str]]:
    seen_mixing = Rows(Independence.MIXED, "a batch differed from its calls run alone")
    views = {}
    for name, each in instance.info.signatures.items() if instance.info else ():
        rows = seen_mixing if name in instance.mixing else each.rows
        views[name] = {"rows": rows.verdict.value, "why": rows.why, "effect": each.effect}
    return views


def _versions(model: Model, fleet: Fleet) -> list[dict[str, Any]]:
    shares = routes.shares(model) or ({} if model.default is None else {model.default: 1.0})
    trial, settings = model.record and model.record.trial, model.config.rollout
    if trial and settings and model.candidate and model.default is not None:
        part = rollout.share(trial.stage, settings)
        shares = {model.default: 1 - part, trial.version: part}
    rows = {s.version: {"state": s.state, "reason": s.message} for s in routes.statuses(model)}
    if model.record:
        for version in policy.rejected(model, model.record) - model.serving.keys():
            each = model.record.rejected[version]
            rows[version] = {"state": "REJECTED", "reason": each.reason}
            if each.evidence:
                rows[version]["evidence"] = _total(each.evidence)  # type: ignore[assignment]
    if model.candidate:
        rows[model.candidate.spec.version] = {"state": "CANDIDATE", "reason": model.waiting}
    instances = {
        i.spec.version: i for i in model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)
    }
    views = []
    for version, row in sorted(rows.items(), reverse=True):
        instance = model.serving.get(version) or instances.get(version)
        host = instance and fleet.hosts.get(instance.host or "")
        holders = (
            [r for r in host.replicas.values() if instance.id in r.loaded]
            if host and instance
            else []
        )
        views.append(
            {
                "version": version,
                **row,
                "share": shares.get(version, 0) / (sum(shares.values()) or 1),
                "kept_by": reasons(model, version),
                "replicas": [
                    {
                        "id": r.address.replica,
                        "node": r.address.node,
                        "pid": r.address.pid,
                        "gpus": r.address.gpus,
                    }
                    for r in holders
                    if not r.address.leaving
                ],
                "shared": bool(host and host.shared),
                "memory_bytes": sum(replica.memory for replica in holders),
                "note": instance.info.note if instance and instance.info else "",
                "signatures": _signatures(instance) if instance else {},
            }
        )
    return views


def view(model: Model, fleet: Fleet) -> dict[str, Any]:
    """A model's entry in GET /admin/models."""
    record, settings = model.record, model.config.rollout
    overrides = [f"version_labels.{label}" for label in record.labels] if record else []
    trial = record and record.trial
    return {
        "name": model.config.name,
        "base_path": redact(model.config.base_path),
        "platform": model.config.model_platform,
        "default_version": model.default,
        "versions": _versions(model, fleet),
        "labels": model.labels,
        "overrides": overrides + (["traffic"] if record and record.split else []),
        "warnings": [redact(text) for text in model.warnings],
        "rollout": {
            "version": trial.version,
            "stage": rollout.stage_name(trial.stage, settings),
            "waiting": model.waiting,
            "evidence": _total(trial.evidence),
        }
        if trial and settings
        else None,
        "shadow": _evidence(model.shadowed[1]) if model.shadowed and model.config.shadow else None,
    }


def history(model: Model) -> list[dict[str, Any]]:
    return list(msgspec.to_builtins(model.record.history)) if model.record else []
