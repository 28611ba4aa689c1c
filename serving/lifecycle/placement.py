"""Whether a version shares a replica, what it reserves, and how many replicas it gets."""

import math

from serving.config.models import ModelConfig, Replicas, Resources
from serving.config.server import ServerConfig
from serving.lifecycle.state import Host, Instance, Spec

# Small versions share replicas when there are more versions than this.
FEW = 6
SMALL_BYTES = 32 << 20
SHARED_VERSIONS, SHARED_BYTES = 128, 512 << 20
# So small that any number of versions fit on a GPU. Memory grows on demand.
AUTOMATIC_GPU_SHARE = 0.01


def resources(spec: Spec, config: ServerConfig) -> Resources:
    asked = spec.resources
    defaults = {"cpus": config.replica_cpus, "gpus": config.replica_gpus}
    return asked.model_copy(update={k: v for k, v in defaults.items() if getattr(asked, k) is None})


def may_share(spec: Spec, model: ModelConfig, config: ServerConfig, crowd: int) -> bool:
    """`crowd` counts the versions of all models."""
    if spec.traits.stateful is not False or spec.isolation == "dedicated":
        return False
    if spec.isolation == "shared":
        return True
    reserves = resources(spec, config).reserves
    many = model.replicas or (config.num_replicas or 1) > 1
    small = spec.size <= SMALL_BYTES and not spec.options.op_libraries
    return crowd > FEW and small and not reserves and not many and model.swap == "load_first"


def has_room(host: Host, spec: Spec) -> bool:
    size = spec.size + sum(each.size for each in host.specs.values())
    return (
        host.shared
        and not host.closed
        and len(host.specs) < SHARED_VERSIONS
        and size <= SHARED_BYTES
    )


def dedicated_host(name: str, spec: Spec, config: ServerConfig, gpus: int) -> Host:
    asked = resources(spec, config)
    automatic = asked.gpus is None and spec.traits.uses_gpu and bool(gpus or asked.accelerator_type)
    if automatic:
        asked = asked.model_copy(update={"gpus": AUTOMATIC_GPU_SHARE})
    return Host(
        name, False, asked, spread_gpus=automatic, stateful=spec.traits.stateful is not False
    )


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


def scale(instance: Instance, limits: Replicas, calls: int, now: float) -> None:
    """Up at once, and down only after a quiet spell."""
    needed = math.ceil(calls / limits.target_calls)
    if needed >= instance.replicas:
        instance.replicas, instance.busy_at = needed, now
    elif now - instance.busy_at >= limits.scale_down_seconds:
        instance.replicas, instance.busy_at = max(needed, instance.replicas // 2), now
    instance.replicas = max(limits.min, min(limits.max, instance.replicas))
