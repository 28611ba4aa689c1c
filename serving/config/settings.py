"""A ServerConfig with the files that its flags name read in."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from serving.config import documents, model_file, root
from serving.config.models import BatchingConfig, ModelConfig
from serving.config.server import ServerConfig
from serving.core.specs import LoadOptions
from serving.errors import ServingError, describe, invalid, redact
from serving.protocol import protos
from serving.storage import read_small_file

T = TypeVar("T")
METRICS_PATH = "/monitoring/prometheus/metrics"
_CHANNEL_ARGUMENTS = (
    "grpc.max_receive_message_length",
    "grpc.max_send_message_length",
    "grpc.max_concurrent_streams",
    "grpc.max_connection_idle_ms",
    "grpc.max_connection_age_ms",
    "grpc.max_connection_age_grace_ms",
    "grpc.keepalive_time_ms",
    "grpc.keepalive_timeout_ms",
)


@dataclass(frozen=True)
class Tls:
    server_key: str = ""
    server_cert: str = ""
    custom_ca: str = ""
    client_verify: bool = False


@dataclass(frozen=True)
class Secrets:
    """These stay in memory, and go from the watcher to a gateway in a call."""

    grpc_tls: Tls | None = None
    rest_tls: Tls | None = None
    api_keys: frozenset[bytes] = frozenset()  # Digests.
    admin_token: bytes = b""  # A digest.


@dataclass(frozen=True)
class Listener:
    """A gateway's settings. A change here, or in the secrets, replaces the gateways."""

    host: str
    port: int
    rest_api_port: int
    grpc_socket_path: str
    rest_api_timeout_in_ms: int
    rest_api_enable_cors_support: bool
    allowed_hosts: tuple[str, ...]
    wait_for_models: bool
    max_request_bytes: int
    access_log: bool
    max_queued_requests: int
    max_queued_bytes: int
    idle_timeout_seconds: float
    read_timeout_seconds: float
    shutdown_timeout_seconds: float
    local_lane: bool
    admin_token_file: str
    gateways_per_node: int = 0
    metrics_path: str = METRICS_PATH
    channel: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, config: ServerConfig, **others: Any) -> "Listener":
        flags = {each.name for each in fields(cls)} & ServerConfig.model_fields.keys()
        return cls(**{name: getattr(config, name) for name in flags}, **others)


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class Settings:
    config: ServerConfig
    listener: Listener
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    load: LoadOptions = field(default_factory=LoadOptions)
    batching: BatchingConfig = field(default_factory=BatchingConfig)
    notes: tuple[str, ...] = ()

    def load_options(self, model: ModelConfig) -> LoadOptions:
        cpus, gpus = model.resources.cpus, model.resources.gpus
        gpus = self.config.replica_gpus if gpus is None else gpus
        # Converting a network takes seconds, for which a cold call would wait.
        openvino = self.config.openvino and not self.config.loads_on_demand(model)
        return replace(
            self.load,
            freeze=self.load.freeze if model.freeze is None else model.freeze,
            shards=model.shards,
            openvino=openvino if model.openvino is None else model.openvino,
            op_libraries=self.config.op_libraries + model.op_libraries,
            cpus=self.config.replica_cpus if cpus is None else cpus,
            gpu_memory_fraction=self.load.gpu_memory_fraction or min(gpus or 0, 1),
        )


def read_models(config: ServerConfig) -> tuple[ModelConfig, ...]:
    if config.models is not None:
        return config.models
    if config.model_config_file:
        data = _read("model_config_file", config.model_config_file)
        return model_file.parse(data, config.model_config_file)
    if not config.model_base_path:
        return ()
    return (ModelConfig.read({"name": config.model_name, "base_path": config.model_base_path}),)


def read_defaults(config: ServerConfig) -> dict[str, Any]:
    """For the models under --model_root."""
    in_file, url = {}, config.model_config_file
    if url:
        in_file = model_file.parse_whole(_read("model_config_file", url), url).defaults
    return root.read_section(config.defaults) | root.read_section(in_file)


def _read(flag: str, url: str) -> bytes:
    try:
        return read_small_file(url)
    except Exception as error:  # Each store has its own.
        raise invalid(f"Cannot read --{flag}={redact(url)}: {describe(error)}") from None


def _from_file(config: ServerConfig, flag: str, parse: Callable[[bytes], T], absent: T) -> T:
    if not (url := getattr(config, flag)):
        return absent
    data = _read(flag, url)
    try:
        return parse(data)
    except ServingError as error:
        raise invalid(f"--{flag}={redact(url)}: {error}") from None


def parse_batching(data: bytes) -> BatchingConfig:
    return BatchingConfig.read(documents.from_text_proto(documents.decode(data), "Batching"))


def _tls(data: bytes) -> Tls:
    tls = Tls(**documents.from_text_proto(documents.decode(data), "SSL"))
    needed = ["server_key", "server_cert", *["custom_ca"] * tls.client_verify]
    for name in needed:
        if "-----BEGIN" not in getattr(tls, name):
            found = "must hold PEM text, not a path" if getattr(tls, name) else "is missing"
            raise invalid(f"{name} {found}.")
    return tls


def _keys(data: bytes) -> list[bytes]:
    lines = map(str.strip, documents.decode(data).splitlines())
    keys = [digest(line.encode()) for line in lines if line and not line.startswith("#")]
    if not keys:
        raise invalid("It holds no key.")
    return keys


def _metrics_path(data: bytes) -> str:
    settings = documents.from_text_proto(documents.decode(data), "Monitoring")
    prometheus = settings.get("prometheus_config", {})
    return str(prometheus.get("path", METRICS_PATH)) if prometheus.get("enable") else ""


def _session_file(data: bytes) -> Any:
    try:
        return documents.parse_text_proto(documents.decode(data), protos.ConfigProto())
    except ServingError:
        with suppress(DecodeError):
            return protos.ConfigProto.FromString(data)
        raise


def _session_config(config: ServerConfig) -> bytes:
    session = _from_file(
        config, "tensorflow_session_config_file", _session_file, protos.ConfigProto()
    )
    both = config.tensorflow_session_parallelism
    if threads := both or config.tensorflow_intra_op_parallelism:
        session.intra_op_parallelism_threads = threads
    if threads := both or config.tensorflow_inter_op_parallelism:
        session.inter_op_parallelism_threads = threads
    if config.mixed_precision:
        session.graph_options.rewrite_options.auto_mixed_precision_onednn_bfloat16 = "ON"
    return bytes(session.SerializeToString(deterministic=True))


def _channel(config: ServerConfig, notes: list[str]) -> dict[str, int]:
    channel = {}
    for argument in config.grpc_channel_arguments:
        key, _, value = argument.partition("=")
        if key not in _CHANNEL_ARGUMENTS:
            notes.append(f"The channel argument {key} has no effect: this is not gRPC's C core.")
        elif not value.removeprefix("-").isdecimal():
            raise invalid(f"--grpc_channel_arguments: {key} needs a whole number.")
        elif key.endswith("_message_length") and not 0 <= int(value) < 2**31 - 1:
            channel[key.removeprefix("grpc.")] = 2**31 - 1  # Both mean no limit.
        elif 0 < int(value) < 2**31 - 1:
            channel[key.removeprefix("grpc.")] = int(value)
    return channel


def read_settings(config: ServerConfig, admin_token: bytes = b"") -> Settings:
    """`admin_token` is the digest of the one that serves where no file gives one."""
    notes = config.notes()
    listener = Listener.of(
        config,
        metrics_path=_from_file(config, "monitoring_config_file", _metrics_path, METRICS_PATH),
        channel=_channel(config, notes),
    )
    secrets = Secrets(
        grpc_tls=_from_file(config, "ssl_config_file", _tls, None),
        rest_tls=_from_file(config, "rest_ssl_config_file", _tls, None),
        api_keys=frozenset(_from_file(config, "api_keys_file", _keys, list[bytes]())),
        admin_token=_from_file(config, "admin_token_file", _keys, [admin_token])[0],
    )
    if secrets.grpc_tls and config.rest_api_port and not secrets.rest_tls:
        notes.append("--ssl_config_file covers gRPC alone. For REST, add --rest_ssl_config_file.")
    load = LoadOptions(
        tags=config.saved_model_tags,
        freeze=config.freeze_variables,
        prefer_tflite=config.prefer_tflite_model,
        session_config=_session_config(config),
        gpu_memory_fraction=config.per_process_gpu_memory_fraction,
        warmup=config.enable_model_warmup,
        warmup_iterations=config.num_request_iterations_for_warmup or 1,
        check_method_names=config.enable_signature_method_name_check,
        tensor_content=config.enable_serialization_as_tensor_content,
        max_tensor_bytes=config.max_tensor_bytes,
    )
    batching = _from_file(config, "batching_parameters_file", parse_batching, BatchingConfig())
    return Settings(config, listener, secrets, load, batching, tuple(notes))
