"""The ConfigProto of a replica's sessions."""

import math
from typing import Any

from serving.loaders.base import LoadOptions
from serving.protocol import protos

# Below this, no op is large enough to be shared out anyway.
TINY_SECONDS = 0.00005
# Waking another thread for a run's ops. Timing runs in a row misses it: the thread stays awake.
_WAKE_SECONDS = 0.0001
_SMALL_BYTES = 32 << 20


def session_config(options: LoadOptions, machine_cpus: int) -> Any:
    """The operator's settings, with the rest chosen for this replica."""
    config = protos.ConfigProto.FromString(options.session_config)
    # Left at 0, TensorFlow would count the host's cores even inside a small container.
    cpus = math.ceil(options.cpus) or machine_cpus
    config.intra_op_parallelism_threads = config.intra_op_parallelism_threads or cpus
    config.inter_op_parallelism_threads = config.inter_op_parallelism_threads or cpus
    config.allow_soft_placement = True
    config.experimental.disable_output_partition_graphs = True
    config.gpu_options.allow_growth = True
    if 0 < options.gpu_memory_fraction < 1:
        config.gpu_options.per_process_gpu_memory_fraction = options.gpu_memory_fraction
    elif not config.gpu_options.per_process_gpu_memory_fraction:
        # Or its limit would for ever be what was free beside the version that it replaces.
        config.gpu_options.per_process_gpu_memory_fraction = 0.98
    return config


def add_open_ended_pool(config: Any, machine_cpus: int) -> int:
    """Give runs with a time limit their own threads, one for each. Returns the pool's index."""
    pools = config.session_inter_op_thread_pool
    if not pools:
        pools.add(num_threads=config.inter_op_parallelism_threads)
    pools.add(num_threads=max(32, 4 * machine_cpus), global_name="tenserve_open_ended")
    return len(pools) - 1


def op_threads(options: LoadOptions) -> int:
    """Those that the operator asked for within one op, or 0."""
    return int(protos.ConfigProto.FromString(options.session_config).intra_op_parallelism_threads)


def wants_bfloat16(options: LoadOptions) -> bool:
    rewrites = protos.ConfigProto.FromString(options.session_config).graph_options.rewrite_options
    return bool(rewrites.auto_mixed_precision_onednn_bfloat16 == rewrites.ON)


def may_want_one_thread(options: LoadOptions, machine_cpus: int, size: int) -> bool:
    """Whether a model is worth loading again, to time it with one thread for each op.

    With more than two CPUs, one thread could be far slower on calls larger than the timed ones.
    """
    return (
        not op_threads(options)
        and size <= _SMALL_BYTES
        and (math.ceil(options.cpus) or machine_cpus) == 2
    )


def prefers_one_thread(one_seconds: float, two_seconds: float) -> bool:
    """Under load one thread always does more, so two must be clearly faster for a lone call."""
    return one_seconds < 1.1 * two_seconds + _WAKE_SECONDS


def wants_pool(options: LoadOptions) -> bool:
    """Whether the operator asked for ops to run side by side."""
    config = protos.ConfigProto.FromString(options.session_config)
    return bool(config.inter_op_parallelism_threads > 1 or config.session_inter_op_thread_pool)
