"""Keeps each instance's host at the right size, also while a swap is short of GPUs."""

from collections.abc import Iterable

from serving.config.server import ServerConfig
from serving.lifecycle import placement
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.state import Instance, Model, Phase

# A replica that has not begun after this long is taken to lack resources.
STARVED_SECONDS = 15.0


def start(model: Model, instance: Instance, fleet: Fleet, config: ServerConfig, crowd: int) -> None:
    spec = instance.spec
    shared = placement.may_share(spec, model.config, config, crowd)
    fleet.place(instance, shared and spec.version not in model.isolated, config)
    host = fleet.hosts[instance.host or ""]
    if host.spread_gpus and not (model.config.replicas or config.num_replicas):
        host.most_per_node = max(fleet.gpus, default=0) or None  # Ray would crowd the small shares.
    if any(each.stuck_runs for each in model.serving.values()):
        host.has_neighbours = False  # At low priority, it would starve beside those runs.
    if model.default in model.serving:
        instance.replicas = max(model.serving[model.default].replicas, 1)


def is_starved(instance: Instance, fleet: Fleet, now: float) -> bool:
    host = fleet.hosts.get(instance.host or "")
    if not host or len(host.replicas) >= host.count:
        return False
    return host.resources.reserves and now - instance.progress_at > STARVED_SECONDS


def loads_beside_calls(models: Iterable[Model], fleet: Fleet, now: float) -> bool:
    """A version that waits for room is not loading yet, and may wait for ever."""
    instances = [each for model in models for each in model.instances.values()]
    return any(each.phase is Phase.READY for each in instances) and any(
        each.phase is Phase.LOADING and not is_starved(each, fleet, now) for each in instances
    )


def _lender(model: Model, instance: Instance) -> Instance | None:
    """The instance that this one will replace, if it has a replica to spare."""
    for each in model.serving.values():
        replaced = (
            each.spec.version == instance.spec.version or each.spec.version not in model.aspired
        )
        if replaced and each.replicas - each.lent > 1 and not each.stateful:
            return each
    return None


def is_warm_enough(model: Model, instance: Instance, fleet: Fleet, now: float) -> bool:
    """A version takes over with all its replicas, or with all that there is room for."""
    host, warm = fleet.hosts[instance.host or ""], len(fleet.holders(instance))
    if warm >= host.count or not model.serving:
        return warm > 0
    return (
        0 < warm == len(host.replicas)
        and is_starved(instance, fleet, now)
        and not _lender(model, instance)
    )


def adjust(model: Model, fleet: Fleet, config: ServerConfig, models: int, now: float) -> None:
    starting = model.in_phase(Phase.LOADING, Phase.LOADED)
    for instance in starting:
        if is_starved(instance, fleet, now) and (lender := _lender(model, instance)):
            lender.lent += 1
            instance.progress_at = now
    for instance in model.in_phase(Phase.LOADING, Phase.READY):
        host = fleet.hosts.get(instance.host or "")
        if host and host.shared:
            instance.stale |= bool(model.config.replicas) and instance.spec.isolation is None
            continue
        instance.stale |= bool(host and host.most_per_node and model.config.replicas)
        gpu_share = sum(fleet.gpus) // models if host and host.spread_gpus else 0
        limits = placement.bounds(instance, model.config, config, gpu_share)
        if instance.phase is Phase.READY:
            placement.scale(instance, limits, fleet.calls(instance), now)
        else:
            instance.replicas = max(limits.min, 1, min(limits.max, instance.replicas))
        if not starting:
            instance.lent = 0
        if not instance.replicas:
            fleet.release(instance)
            instance.host = None
            continue
        if host is None:
            fleet.place(instance, False, config)
            instance.progress_at = now
        host, count = fleet.hosts[instance.host or ""], max(instance.replicas - instance.lent, 1)
        if count > host.count:
            instance.progress_at = now
        host.count = count
