"""Compares one model's aspired versions with what runs."""

from dataclasses import dataclass, field

from serving.lifecycle import policy
from serving.lifecycle.record import Record
from serving.lifecycle.state import Instance, Model, Phase, Spec


@dataclass
class Plan:
    aspired: tuple[int, ...] = ()
    load: list[Spec] = field(default_factory=list)
    unload: list[Instance] = field(default_factory=list)
    serving: dict[int, Instance] = field(default_factory=dict)
    default: int | None = None
    labels: dict[str, int] = field(default_factory=dict)
    candidate: Instance | None = None


def reconcile(model: Model, record: Record, now: float) -> Plan:
    """Move toward the aspired versions. What clients use stays until something can replace it."""
    live = model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)
    if model.removed:
        return Plan(unload=live)
    # Of two instances of one version, the later is the replacement.
    ready = {each.spec.version: each for each in live if each.phase is Phase.READY}
    aspired = policy.aspire(model, record, ready, now)
    usable = {
        v: each for v, each in ready.items() if v not in aspired.withheld or v in model.serving
    }
    plan = Plan(tuple(sorted(aspired.all() & model.listing.folders.keys(), reverse=True)))

    fallback = [model.default, *aspired.stand_ins]
    plan.default = next((v for v in (*aspired.by_policy, *fallback) if v in usable), None)
    for label, target in policy.label_targets(model).items():
        before = model.labels.get(label)
        plan.labels[label] = before if target not in usable and before in usable else target

    keep = {*aspired.by_policy, *aspired.pinned, plan.default, *plan.labels.values()}
    unread = set(plan.aspired) - model.listing.found.keys()
    if unread or model.listing.problem or not model.listing.folders:
        keep |= model.serving.keys()  # Too little is known to take anything away.
    plan.serving = {version: each for version, each in usable.items() if version in keep}
    if aspired.candidate is not None:
        plan.candidate = ready.get(aspired.candidate)

    specs = [spec for version in plan.aspired if (spec := model.spec(version))]
    for each in live:
        if each.phase is Phase.READY:
            if each is not plan.serving.get(each.spec.version) and each is not plan.candidate:
                plan.unload.append(each)
        elif not (each.spec in specs and model.is_current(each.spec)) and (
            not unread or each.spec.base_path != model.config.base_path
        ):
            plan.unload.append(each)
    if not unread and not model.listing.problem:
        present = [each.spec for each in live if not each.stale and each not in plan.unload]
        plan.load = [spec for spec in specs if spec not in present and _is_due(model, spec, now)]
    if plan.load and model.config.swap == "unload_first":
        _unload_first(model, plan)
    return plan


def _is_due(model: Model, spec: Spec, now: float) -> bool:
    found = model.listing.found[spec.version]
    if found.changing or (found.unsettled and model.serving):
        return False
    failure = model.failure(spec.version)
    if failure is None:
        return True
    if model.config.swap == "unload_first" and model.serving:
        return False  # Each retry would open a new gap.
    return failure.retry_at is not None and failure.retry_at <= now


def _unload_first(model: Model, plan: Plan) -> None:
    for version, each in list(plan.serving.items()):
        if version not in plan.aspired or each.spec != model.spec(version):
            plan.unload.append(plan.serving.pop(version))
    if plan.default not in plan.serving:
        plan.default = None
    if plan.unload or model.in_phase(Phase.DRAINING, Phase.STOPPING):
        plan.load = []
