"""Keeps each instance at the right number of replicas, also while a swap is short of GPUs."""

from serving.lifecycle import placement
from serving.lifecycle.effects import Placement
from serving.lifecycle.state import Instance, Model, Phase

# A replica that has not begun after this long is taken to lack resources.
STARVED_SECONDS = 15.0


def is_starved(model: Model, instance: Instance, now: float) -> bool:
    running = model.running(instance)
    waited = now - max(running.progress_at, instance.borrowed_at)
    short = running.started_replicas < running.wanted_replicas
    return short and bool(running.reservation) and waited > STARVED_SECONDS


def _lender(model: Model, instance: Instance) -> Instance | None:
    """The instance that this one will replace, if it has a replica to spare."""
    for version, each in model.serving.items():
        replaced = version == instance.spec.version or version not in model.status.aspired
        if replaced and each.replicas - each.lent > 1 and not each.stateful:
            return each
    return None


def is_warm_enough(model: Model, instance: Instance, now: float) -> bool:
    """A version takes over with all its replicas, or with all that there is room for."""
    running = model.running(instance)
    warm = len(running.holders)
    if warm >= running.wanted_replicas or not model.serving:
        return warm > 0
    return (
        0 < warm == running.started_replicas
        and is_starved(model, instance, now)
        and not _lender(model, instance)
    )


def _fills_machine(model: Model, instance: Instance) -> bool:
    """Whether nothing sets its number of replicas, so that it may take idle cores."""
    running = model.running(instance)
    asked = model.config.replicas or model.server.num_replicas or model.config.max_concurrency
    if asked or instance.shared or running.reservation or not running.host:
        return False
    return not (instance.stateful and instance.info)


def adjust(model: Model, now: float) -> Model:
    starting = model.in_phase(Phase.LOADING, Phase.LOADED)
    for instance in starting:
        if is_starved(model, instance, now) and (lender := _lender(model, instance)):
            model = model.with_instance(lender, lent=lender.lent + 1)
            model = model.with_instance(instance, borrowed_at=now)
    for instance in model.in_phase(Phase.LOADING, Phase.READY):
        running = model.running(instance)
        # A host of the wrong kind for `replicas` is replaced as a swap.
        fixed = (instance.shared and instance.spec.isolation is None) or running.most_per_node
        if fixed and model.config.replicas:
            model = model.with_instance(instance, stale=True)
        elif _fills_machine(model, instance):
            model = model.with_instance(placement.fill(instance, running, now))
        elif not instance.shared:
            has_gpu = running.spread_gpus and not (running.info and running.info.device == "CPU")
            gpu_share = model.observed.around.gpu_share * has_gpu
            limits = placement.bounds(instance, model.config, model.server, gpu_share)
            if instance.phase is Phase.READY:
                scaled = placement.scale(instance, limits, running.calls, now)
                model = model.with_instance(scaled, lent=instance.lent if starting else 0)
            elif running.host:  # Until it is placed, its share of the GPUs is not known.
                replicas = max(limits.min, 1, min(limits.max, instance.replicas))
                model = model.with_instance(instance, replicas=replicas)
    return model


def placements(model: Model) -> list[Placement]:
    # At low priority, a load would starve beside runs that never end.
    urgent = any(model.running(each).stuck.runs for each in model.serving.values())
    on_demand = model.server.loads_on_demand(model.config)
    return [
        Placement(
            instance=each.id,
            spec=each.spec,
            shared=each.shared,
            replicas=1 if each.shared else max(each.replicas - each.lent, 1),
            urgent=urgent or on_demand,  # A call is waiting for it.
            on_demand=on_demand,
            one_per_gpu=not (model.config.replicas or model.server.num_replicas),
        )
        for each in model.status.instances.values()
        if each.phase is not Phase.STOPPING and each.replicas
    ]
