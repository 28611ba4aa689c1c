"""Compares one model's aspired versions with what runs."""

from dataclasses import dataclass, field

from serving.core.record import Record
from serving.core.specs import Spec
from serving.lifecycle import policy
from serving.lifecycle.state import Instance, Model, Phase


@dataclass
class Plan:
    aspired: tuple[int, ...] = ()
    load: list[Spec] = field(default_factory=list)
    unload: list[Instance] = field(default_factory=list)
    serving: dict[int, Instance] = field(default_factory=dict)
    default: int | None = None
    labels: dict[str, int] = field(default_factory=dict)
    candidate_version: int | None = None
    candidate: Instance | None = None


def reconcile(model: Model, record: Record, now: float) -> Plan:
    """Move toward the aspired versions. What clients use stays until something can replace it."""
    live = model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)
    if model.desired.removed:
        return Plan(unload=live)
    status, listing, ready = model.status, model.listing, model.in_phase(Phase.READY)
    aspired = policy.aspire(model, record, {each.spec.version for each in ready}, now)
    # Of two instances of one version, the later is the replacement.
    usable = {e.spec.version: e for e in ready if _may_serve(model, record, aspired, e)}
    plan = Plan(tuple(sorted(aspired.all() & listing.folders.keys(), reverse=True)))

    fallback = [status.default, *aspired.stand_ins]
    plan.default = next((v for v in (*aspired.by_policy, *fallback) if v in usable), None)
    for label, target in policy.label_targets(model).items():
        before = status.labels.get(label)
        plan.labels[label] = before if target not in usable and before in usable else target

    keep = {*aspired.by_policy, *aspired.pinned, plan.default, *plan.labels.values()}
    unread = set(plan.aspired) - listing.found.keys()
    if unread or not listing.folders or (listing.problem and plan.default == status.default):
        keep |= model.serving.keys()  # Too little is known to take anything away.
    if model.has_moved and aspired.candidate is not None:
        keep |= model.serving.keys()
    plan.serving = {version: each for version, each in usable.items() if version in keep}
    plan.candidate_version = status.candidate_version if unread else aspired.candidate
    for each in ready:
        untried = each.spec.version == plan.candidate_version and each not in plan.serving.values()
        if untried and each.spec == model.spec(each.spec.version):
            plan.candidate = each

    barred = (aspired.withheld & model.serving.keys()) - {aspired.candidate}
    specs = [spec for v in plan.aspired if v not in barred and (spec := model.spec(v))]
    for each in live:
        if each.phase is Phase.READY:
            if each is not plan.serving.get(each.spec.version) and each is not plan.candidate:
                plan.unload.append(each)
        elif not (each.spec in specs and model.is_current(each.spec)) and (
            not unread or each.spec.base_path != model.config.base_path
        ):
            plan.unload.append(each)
    if listing.problem:  # A node may still have the files of a version that an operator wants back.
        specs = [s for s in specs if s.version == record.promoted and s.version not in usable]
    if not unread:
        present = [each.spec for each in live if not each.stale and each not in plan.unload]
        plan.load = [spec for spec in specs if spec not in present and _is_due(model, spec, now)]
    if plan.load and model.config.swap == "unload_first":
        _unload_first(model, plan)
    return plan


def _may_serve(model: Model, record: Record, aspired: policy.Aspired, instance: Instance) -> bool:
    spec = instance.spec
    if model.status.serving.get(spec.version) == instance.id:
        return True
    if (spec.version, spec.fingerprint) == (record.promoted, record.promoted_fingerprint):
        return True
    return spec.version not in aspired.withheld and spec == model.spec(spec.version)


def _is_due(model: Model, spec: Spec, now: float) -> bool:
    found = model.listing.found[spec.version]
    if model.observed.held:
        return False
    if found.changing or (found.unsettled and model.serving) or model.part_wait(spec.version):
        return False
    failure = model.failure(spec.version)
    if failure is None:
        return True
    if model.config.swap == "unload_first" and model.serving:
        return False  # Each retry would open a new gap.
    if failure.error.passing and failure.at < model.listing.recovered_at:
        return True
    return failure.retry_at is not None and failure.retry_at <= now


def _unload_first(model: Model, plan: Plan) -> None:
    for version, each in list(plan.serving.items()):
        if version not in plan.aspired or each.spec != model.spec(version):
            plan.unload.append(plan.serving.pop(version))
    if plan.default not in plan.serving:
        plan.default = None
    if plan.unload or model.in_phase(Phase.DRAINING, Phase.STOPPING):
        plan.load = []
