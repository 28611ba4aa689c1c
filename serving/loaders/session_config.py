"""The ConfigProto of a replica's sessions."""

import math
from collections.abc import Iterable
from typing import Any

from serving.loaders.base import LoadOptions
from serving.protocol import protos

# Below this run time, handing work to other threads costs more than it saves.
QUICK_SECONDS = 0.002
# Below this, no op is large enough to be shared out anyway.
_TINY_SECONDS = 0.00004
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
    return config


def wants_one_thread(
    options: LoadOptions, machine_cpus: int, size: int, run_seconds: Iterable[float]
) -> bool:
    """Whether to load a model again, with one thread for each op.

    With more than two CPUs, that could slow down calls that are larger than the measured ones.
    """
    given = protos.ConfigProto.FromString(options.session_config).intra_op_parallelism_threads
    if given or size > _SMALL_BYTES or (math.ceil(options.cpus) or machine_cpus) != 2:
        return False
    return _TINY_SECONDS < max(run_seconds, default=0) < QUICK_SECONDS


def wants_pool(options: LoadOptions) -> bool:
    """Whether the operator asked for ops to run side by side."""
    config = protos.ConfigProto.FromString(options.session_config)
    return bool(config.inter_op_parallelism_threads > 1 or config.session_inter_op_thread_pool)
