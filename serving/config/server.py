"""All configuration. Each field with a description is a flag, for parsing, --help and the docs."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from serving.config.base import Section
from serving.config.models import ModelConfig, Models

MIB = 1 << 20
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda v: [w.strip() for w in v.split(",") if w.strip()] if isinstance(v, str) else v
    ),
]


def flag(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


def path(text: str) -> Any:
    return Field("", description=text, json_schema_extra={"kind": "path"})


def ignored(default: Any, why: str) -> Any:
    return Field(default, description=why, json_schema_extra={"kind": "ignored"})


def refused(default: Any, why: str) -> Any:
    """For what would change answers or security if it were ignored."""
    return Field(default, description=why, json_schema_extra={"kind": "refused"})


class ServerConfig(Section):
    models: Models | None = None
    defaults: dict[str, Any] = {}

    model_name: str = flag("default", "Name of the model at `--model_base_path`.")
    model_base_path: str = path("Folder or URL that holds one model's numbered versions.")
    model_config_file: str = path(
        "Text proto, YAML or JSON that lists models. Overrides the two above."
    )
    model_root: str = path("Folder or URL in which each folder is a model.")
    allow_python_models: bool = flag(False, "Run a `model.py` that is found under `--model_root`.")
    load_on_demand: bool = flag(False, "Default of a model's `load_on_demand`.")
    max_loaded_bytes: int = flag(
        0, "Above this, models that load on demand leave. 0 is 60% of the nodes' memory.", ge=0
    )
    model_config_file_poll_wait_seconds: float = flag(
        0, "How often to read that file. 0 or less is once."
    )
    file_system_poll_wait_seconds: float | None = flag(
        None,
        "How often to look for versions. Unset: about 1 on disk, 30 on a URL. 0 or less is once.",
    )
    saved_model_tags: Words = flag(("serve",), "Tags of the meta graph to load.")
    prefer_tflite_model: bool = flag(False, "Serve a version's `model.tflite` if it has one.")
    op_libraries: Words = flag((), "Modules or `.so` files with custom ops, for every model.")
    max_num_load_retries: int = flag(
        5, "Retries of a failed load, until its files change. Under 0 is for ever."
    )
    load_retry_interval_micros: int = flag(60_000_000, "Wait between those retries.", ge=0)
    load_timeout_seconds: float = flag(900, "A load that takes longer has failed.", gt=0)
    enable_model_warmup: bool = flag(True, "Run a version before it gets traffic.")
    num_request_iterations_for_warmup: int = flag(0, "Runs of each warmup record. 0 is once.")
    cache_dir: str = path(
        "Where each node keeps downloaded versions. A private temporary folder if unset."
    )
    cache_bytes: int = flag(
        10 << 30, "Versions no longer in use leave the cache above this size.", ge=0
    )
    state_dir: str = path("Folder or URL for operators' decisions and rollout verdicts.")

    host: str = flag("127.0.0.1", "Address to listen on.")
    port: int = flag(8500, "gRPC port. 0 is off.", ge=0, le=65535)
    rest_api_port: int = flag(8501, "REST port. 0 is off.", ge=0, le=65535)
    grpc_socket_path: str = path("Also serve gRPC on this Unix socket.")
    grpc_channel_arguments: Words = flag(
        (), "`key=value` pairs: message sizes, connection age, idle time, keepalive and streams."
    )
    rest_api_timeout_in_ms: int = flag(30_000, "Deadline of a REST call. 0 or less is none.")
    rest_api_enable_cors_support: bool = flag(False, "Let pages of any origin call `/v1/`.")
    allowed_hosts: Words = flag(
        (), "Other names by which browsers may reach a REST port on loopback, as through a proxy."
    )
    wait_for_models: bool = flag(
        False, "Open the ports only when every model has a version available."
    )
    enable_signature_method_name_check: bool = flag(
        False, "A signature's method name must fit the API called."
    )
    enable_serialization_as_tensor_content: bool = flag(
        False, "gRPC Predict replies use `tensor_content`."
    )

    ssl_config_file: str = path("TensorFlow Serving's SSLConfig: TLS for gRPC's TCP port.")
    rest_ssl_config_file: str = path("The same for the REST port.")
    api_keys_file: str = path("Bearer keys, one to a line. With it, calls without one are refused.")
    admin_token_file: str = path("The token that admin writes and the reload RPC need.")
    reload_roots: Words = flag((), "Where else a reload RPC without the token may load from.")

    max_request_bytes: int = flag(
        256 * MIB, "Largest request, before and after gzip.", gt=0, lt=2**31
    )
    max_tensor_bytes: int = flag(
        1024 * MIB, "Largest size that a request's tensor may expand to.", gt=0
    )
    max_queued_requests: int = flag(
        4096, "Calls that may wait for one version at one gateway.", gt=0
    )
    max_queued_bytes: int = flag(
        1024 * MIB, "Bytes that may wait for one version at one gateway.", gt=0
    )
    idle_timeout_seconds: float = flag(650, "Idle connections are closed after this.", gt=0)
    read_timeout_seconds: float = flag(30, "A request that stalls this long is dropped.", gt=0)
    shutdown_timeout_seconds: float = flag(
        25, "How long accepted calls get to finish at shutdown.", ge=0
    )

    enable_batching: bool | None = flag(
        None, "`true` batches by the parameters below, and `false` never. Unset is automatic."
    )
    batching_parameters_file: str = path("TensorFlow Serving's BatchingParameters.")
    enable_per_model_batching_parameters: bool = flag(
        False, "Batch by each version's `batching_params.pbtxt`, and not without one."
    )
    freeze_variables: bool = flag(True, "Default of a model's `freeze`.")
    openvino: bool = flag(True, "Default of a model's `openvino`.")
    tensorflow_intra_op_parallelism: int = flag(0, "Threads within one op. 0 chooses for each run.")
    tensorflow_inter_op_parallelism: int = flag(
        0, "Threads across ops. 0 chooses by measured run time."
    )
    tensorflow_session_parallelism: int = flag(0, "Sets both of the above.")
    tensorflow_session_config_file: str = path(
        "A ConfigProto, as text or binary. Flags override it."
    )
    per_process_gpu_memory_fraction: float = flag(
        0, "Cap on a replica's GPU memory. 0 is none.", ge=0, le=1
    )
    mixed_precision: Literal["", "bfloat16"] = flag(
        "", "`bfloat16` computes dense layers in it, on a CPU that can."
    )

    ray_address: str = flag("", "Join this Ray cluster, in place of starting one.")
    num_replicas: int | None = flag(
        None, "Default of a model's `replicas`. Unset adds them as they get busy.", ge=1
    )
    replica_cpus: float = flag(0, "Default of a model's `resources.cpus`.", ge=0)
    replica_gpus: float | None = flag(
        None, "Default of a model's `resources.gpus`. Unset uses the GPUs found.", ge=0
    )
    shared_replica_growth_bytes: int = flag(
        1024 * MIB, "A shared replica that has grown by this is replaced.", gt=0
    )
    gateways_per_node: int = flag(
        0, "Processes that share a node's ports. 0 adds them as they get busy.", ge=0, le=64
    )
    local_lane: bool = flag(True, "Reach replicas on the gateway's node by Unix socket.")

    monitoring_config_file: str = path(
        "TensorFlow Serving's MonitoringConfig: the path of the metrics."
    )
    log_format: Literal["text", "json"] = flag("text", "`text` or `json`.")
    access_log: bool = flag(False, "Log one line for each call.")

    allow_version_labels_for_unavailable_models: bool = ignored(
        False, "a label may always name a version that is not loaded yet"
    )
    enable_grpc_healthcheck_service: bool = ignored(False, "grpc.health.v1 is always served")
    rest_api_num_threads: int = ignored(0, "calls wait in queues and hold no thread")
    grpc_max_threads: int = ignored(0, "calls wait in queues and hold no thread")
    num_load_threads: int = ignored(0, "versions load side by side, in their replicas")
    num_unload_threads: int = ignored(0, "versions unload side by side, in their replicas")
    num_tflite_pools: int = ignored(0, "each replica has one interpreter")
    num_tflite_interpreters_per_pool: int = ignored(1, "each replica has one interpreter")
    xla_cpu_compilation_enabled: bool = ignored(False, "`jit_compile` functions always run")
    xla_gpu_compilation_enabled: bool = ignored(False, "`jit_compile` functions always run")
    thread_pool_factory_config_file: str = ignored("", "there are no C++ thread pool plug-ins")
    enable_profiler: bool = ignored(True, "there is no profiler service")
    flush_filesystem_caches: bool = ignored(True, "TensorFlow reads only local files here")
    remove_unused_fields_from_bundle_metagraph: bool = ignored(
        True, "the meta graph is always dropped after loading"
    )
    skip_initialize_tpu: bool = ignored(False, "TPUs are not used")
    use_alts_credentials: bool = refused(False, "ALTS is not supported; use `--ssl_config_file`")
    platform_config_file: str = refused(
        "", "it would replace the session, batching and warmup flags; use those"
    )

    @field_validator(
        "model_config_file_poll_wait_seconds",
        "num_request_iterations_for_warmup",
        "tensorflow_intra_op_parallelism",
        "tensorflow_inter_op_parallelism",
        "tensorflow_session_parallelism",
    )
    @classmethod
    def _negative_is_unset(cls, value: float) -> float:
        return max(value, 0)

    @classmethod
    def kind(cls, name: str) -> str:
        extra = cls.model_fields[name].json_schema_extra
        return str(extra["kind"]) if isinstance(extra, dict) else ""

    def loads_on_demand(self, model: ModelConfig) -> bool:
        return self.load_on_demand if model.load_on_demand is None else model.load_on_demand

    def notes(self) -> list[str]:
        return [
            f"--{name} has no effect: {type(self).model_fields[name].description}."
            for name in sorted(self.model_fields_set)
            if self.kind(name) == "ignored"
        ]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.model_fields_set:
            if self.kind(name) == "refused" and getattr(self, name):
                raise ValueError(f"--{name}: {type(self).model_fields[name].description}.")
        if self.models is None and not (
            self.model_base_path or self.model_config_file or self.model_root
        ):
            raise ValueError("Give --model_base_path, --model_config_file or --model_root.")
        if self.models is not None and (self.model_base_path or self.model_config_file):
            raise ValueError("Give models, or a base path or config file, but not both.")
        if not (self.port or self.grpc_socket_path or self.rest_api_port):
            raise ValueError("Give --port, --grpc_socket_path or --rest_api_port.")
        if self.port and self.port == self.rest_api_port:
            raise ValueError("--port and --rest_api_port must differ.")
        batching = self.batching_parameters_file or self.enable_per_model_batching_parameters
        if batching and not self.enable_batching:
            raise ValueError("Batching parameters need --enable_batching.")
        threads = self.tensorflow_intra_op_parallelism and self.tensorflow_inter_op_parallelism
        if threads and self.tensorflow_session_parallelism:
            raise ValueError("Give --tensorflow_session_parallelism or the two that it sets.")
        return self
