"""Whether a version shares a replica, what it reserves, and how many replicas it gets."""

import math
from collections.abc import Collection
from dataclasses import replace

from serving.config.models import ModelConfig, Replicas
from serving.config.server import ServerConfig
from serving.core.specs import Reservation, Spec
from serving.lifecycle.state import Instance, Phase, Running

# Small versions share replicas when there are more versions than this.
FEW = 6
SMALL_BYTES = 32 << 20
SHARED_VERSIONS, SHARED_BYTES = 128, 512 << 20
# So small that any number of versions fit on a GPU. Memory grows on demand.
AUTOMATIC_GPU_SHARE = 0.01
# A version's graph and session with its part of a shared process; and a process of its own.
_SHARED_OVERHEAD, _PROCESS_BYTES = 4 << 20, 160 << 20
_QUIET_SECONDS = 120.0


def _asked(spec: Spec, config: ServerConfig) -> Reservation:
    cpus, gpus = spec.resources.cpus, spec.resources.gpus
    return replace(
        spec.resources,
        cpus=config.replica_cpus if cpus is None else cpus,
        gpus=config.replica_gpus if gpus is None else gpus,
    )


def may_share(spec: Spec, model: ModelConfig, config: ServerConfig, version_count: int) -> bool:
    """`version_count` is that of all models."""
    if spec.traits.stateful is not False or spec.isolation == "dedicated":
        return False
    if spec.isolation == "shared":
        return True
    reserves = bool(_asked(spec, config))
    many = model.replicas or (config.num_replicas or 1) > 1
    small = spec.size <= SMALL_BYTES and not spec.options.op_libraries
    crowded = version_count > FEW or config.loads_on_demand(model)
    return crowded and small and not reserves and not many and model.swap == "load_first"


def footprint(spec: Spec, shared: bool) -> int:
    """The memory that one replica of a version is taken to need."""
    files = 0 if spec.options.fans_out else spec.size * 1.1 / spec.options.shards
    return round(files) + (_SHARED_OVERHEAD if shared else _PROCESS_BYTES)


def has_room(held: Collection[Spec], spec: Spec) -> bool:
    """Whether a shared host that holds these can take one more."""
    size = spec.size + sum(each.size for each in held)
    return len(held) < SHARED_VERSIONS and size <= SHARED_BYTES


def reserve(spec: Spec, config: ServerConfig, gpus: int) -> tuple[Reservation, bool]:
    """What each of a version's own replicas reserves, and whether it takes a GPU unasked."""
    asked = _asked(spec, config)
    automatic = asked.gpus is None and spec.traits.uses_gpu and bool(gpus or asked.accelerator_type)
    return replace(asked, gpus=AUTOMATIC_GPU_SHARE) if automatic else asked, automatic


def bounds(
    instance: Instance, model: ModelConfig, config: ServerConfig, gpu_share: int
) -> Replicas:
    """`gpu_share` is the GPUs that fall to this model, if it takes them unasked."""
    if instance.stateful:
        # Scaling down would throw state away.
        count = max(model.replicas.min, 1) if model.replicas else 1
    elif model.replicas:
        return model.replicas
    else:
        count = config.num_replicas or max(gpu_share, 1)
    return Replicas(min=count, max=count)


def scale(instance: Instance, limits: Replicas, calls: int, now: float) -> Instance:
    """Up at once, and down only after a quiet spell."""
    needed, replicas, busy_at = math.ceil(calls / limits.target_calls), instance.replicas, now
    if limits.min == limits.max:
        return replace(instance, replicas=limits.min)
    if needed >= replicas:
        replicas = needed
    elif now - instance.busy_at >= limits.scale_down_seconds:
        replicas = max(needed, replicas // 2)
    else:
        busy_at = instance.busy_at
    return replace(instance, replicas=max(limits.min, min(limits.max, replicas)), busy_at=busy_at)


def fill(instance: Instance, running: Running, now: float) -> Instance:
    """Up while Python limits every replica and calls wait; down after a quiet spell."""
    count = instance.replicas
    if instance.phase is not Phase.READY:
        return instance
    if running.room and len(running.holders) == count < running.calls:
        cores = sum({each.node: each.cpus for each in running.holders}.values())
        return replace(
            instance, replicas=max(count, min(count + min(count, running.room), cores)), busy_at=now
        )
    if count == 1 or now - instance.busy_at < _QUIET_SECONDS / 4:
        return instance
    if running.calls >= count:
        return replace(instance, busy_at=now)
    if now - instance.busy_at < _QUIET_SECONDS:
        return instance
    return replace(instance, replicas=max(running.calls, count // 2, 1), busy_at=now)
