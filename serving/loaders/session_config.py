"""The ConfigProto of a replica's sessions."""

import math
from typing import Any

from serving.loaders.base import LoadOptions
from serving.protocol import protos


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


def wants_pool(options: LoadOptions) -> bool:
    """Whether the operator asked for ops to run side by side."""
    config = protos.ConfigProto.FromString(options.session_config)
    return bool(config.inter_op_parallelism_threads > 1 or config.session_inter_op_thread_pool)
