"""One model's settings: TensorFlow Serving's fields, then tenserve's own."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from serving import plugins
from serving.config.base import Section
from serving.core.calls import Batching


def _printable(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text) or text != text.strip():
        raise ValueError(f"{text[:80]!r} has a control character, or a space at one end.")
    return text


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _unwrap(value: Any) -> Any:
    """Protobuf wraps some numbers as `{value: 8}`."""
    return value.get("value", 0) if isinstance(value, dict) and value.keys() <= {"value"} else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Name = Annotated[
    str, BeforeValidator(_as_text), Field(min_length=1, max_length=1024), AfterValidator(_printable)
]
Version = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Positive = Annotated[int, BeforeValidator(_unwrap), Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Latest(Section):
    num_versions: int = Field(1, ge=0)


class Specific(Section):
    versions: tuple[Version, ...] = Field(min_length=1)

    @field_validator("versions", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | str) else value


class All(Section):
    pass


class Policy(Section):
    latest: Latest | None = None
    all: All | None = None
    specific: Specific | None = None

    @field_validator("latest", "all", "specific", mode="before")
    @classmethod
    def _bare_key(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if len(self.model_fields_set) > 1:
            raise ValueError("Give one of latest, all and specific.")
        return self


class LogCollector(Section):
    type: str = ""
    filename_prefix: str = Field(min_length=1)


class Sampling(Section):
    sampling_rate: Share = 0.0


class LoggingConfig(Section):
    log_collector_config: LogCollector
    sampling_config: Sampling = Sampling()


class BatchingConfig(Section):
    max_batch_size: Positive = 1000
    batch_timeout_micros: Annotated[int, BeforeValidator(_unwrap), Field(ge=0)] = 0
    max_enqueued_batches: Positive = 10
    num_batch_threads: Positive | None = None
    thread_pool_name: Annotated[str, BeforeValidator(_unwrap)] = "batch_threads"
    enable_large_batch_splitting: Annotated[bool, BeforeValidator(_unwrap)] = False
    max_execution_batch_size: Positive | None = None
    allowed_batch_sizes: tuple[Positive, ...] = ()
    pad_variable_length_inputs: bool = False

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        sizes, settings = list(self.allowed_batch_sizes), self.settings()
        if settings.run_rows > self.max_batch_size:
            raise ValueError("max_execution_batch_size is larger than max_batch_size.")
        ends = self.max_batch_size, settings.run_rows
        if sizes and (sizes != sorted(set(sizes)) or sizes[-1] not in ends):
            raise ValueError("allowed_batch_sizes must ascend and end with max_batch_size.")
        return self

    def settings(self) -> Batching:
        split = self.enable_large_batch_splitting
        return Batching(
            max_rows=self.max_batch_size,
            run_rows=(split and self.max_execution_batch_size) or self.max_batch_size,
            split=split,
            allowed_sizes=self.allowed_batch_sizes,
            pad=self.pad_variable_length_inputs,
            timeout_seconds=self.batch_timeout_micros / 1e6,
            max_queued_batches=self.max_enqueued_batches,
            threads=self.num_batch_threads or 0,
            pool_name=self.thread_pool_name,
        )


class Replicas(Section):
    min: int = Field(1, ge=0)
    max: int = Field(ge=1)
    target_calls: float = Field(4, gt=0)
    scale_down_seconds: float = Field(120, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _fixed(cls, data: Any) -> Any:
        return {"min": data, "max": data} if isinstance(data, int | str) else data

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is larger than max.")
        return self


class Resources(Section):
    cpus: float | None = Field(None, ge=0)
    gpus: float | None = Field(None, ge=0)
    memory: int | None = Field(None, gt=0)
    accelerator_type: str | None = None

    @field_validator("gpus")
    @classmethod
    def _whole_or_fraction(cls, value: float | None) -> float | None:
        if value and value > 1 and value % 1:
            raise ValueError("More than one GPU must be a whole number.")
        return value


class Shadow(Section):
    version: Version
    rate: Share = 0.1


EVERY_OUTPUT = "*"


class Rollout(Section):
    steps: tuple[Annotated[float, Field(gt=0, le=100)], ...] = (5, 25, 50)
    step_seconds: float = Field(60, ge=0)
    min_requests: int = Field(200, ge=1)
    shadow_rate: float = Field(0.25, gt=0, le=1)
    max_slowdown: float = Field(1.5, ge=1)
    # Each is one bound for all outputs, or a bound for each output that it names.
    max_difference: dict[str, Annotated[float, Field(ge=0)]] = {}
    max_mean_difference: dict[str, Annotated[float, Field(ge=0)]] = {}
    min_top1_agreement: dict[str, Share] = {}
    score_threshold: float = 0.5
    keep_previous_seconds: float = Field(600, ge=0)

    @field_validator("max_difference", "max_mean_difference", "min_top1_agreement", mode="before")
    @classmethod
    def _for_all_outputs(cls, bound: Any) -> Any:
        return {} if bound is None else bound if isinstance(bound, dict) else {EVERY_OUTPUT: bound}

    @field_validator("steps")
    @classmethod
    def _ascending(cls, steps: tuple[float, ...]) -> tuple[float, ...]:
        if list(steps) != sorted(steps):
            raise ValueError("The steps must ascend.")
        return steps


Traffic = dict[Name, Annotated[float, Field(ge=0)]]


class ModelConfig(Section):
    name: Name
    base_path: Annotated[str, AfterValidator(_printable)]
    model_platform: Annotated[str, BeforeValidator(_lower)] = "tensorflow"
    model_version_policy: Policy = Policy()
    version_labels: dict[Name, Version] = {}
    logging_config: LoggingConfig | None = None

    batching: BatchingConfig | Literal[False] | None = None
    freeze: bool | None = None
    openvino: bool | None = None
    op_libraries: tuple[str, ...] = ()
    load_on_demand: bool | None = None
    shards: int = Field(1, ge=1, le=256)
    swap: Annotated[Literal["load_first", "unload_first"], BeforeValidator(_lower)] = "load_first"
    replicas: Replicas | None = None
    resources: Resources = Resources()
    isolation: Annotated[Literal["dedicated", "shared"] | None, BeforeValidator(_lower)] = None
    max_concurrency: int | None = Field(None, ge=1, le=256)
    traffic: Traffic = {}
    shadow: Shadow | None = None
    rollout: Rollout | None = None

    @field_validator("base_path")
    @classmethod
    def _absolute(cls, path: str) -> str:
        if not re.match(r"/|[A-Za-z][\w+.-]*://", path):
            raise ValueError(f"Expected an absolute path or URI; got {path!r}.")
        return path

    @field_validator("model_platform")
    @classmethod
    def _installed(cls, platform: str) -> str:
        if platform not in (known := plugins.installed("tenserve.loaders")):
            raise ValueError(f"No loader for {platform!r}. Installed: {', '.join(sorted(known))}.")
        return platform

    @field_validator("batching", mode="before")
    @classmethod
    def _switch_or_section(cls, value: Any) -> BatchingConfig | Literal[False]:
        word = str(value).lower() if isinstance(value, bool | str) else None
        if word in ("false", "no", "off"):
            return False
        return BatchingConfig.model_validate({} if word in ("true", "yes", "on") else value)

    @field_validator("rollout", mode="before")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("It is blank. Write `rollout: {}` for the defaults, or leave it out.")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in self.traffic:
            if not key.isdecimal() and key not in self.version_labels:
                raise ValueError(f"traffic names {key!r}, which is neither a version nor a label.")
        if self.traffic and not sum(self.traffic.values()):
            raise ValueError("The shares in traffic add up to 0.")
        if self.rollout and (self.traffic or self.shadow or self.swap == "unload_first"):
            raise ValueError("rollout cannot be used with traffic, shadow or swap: unload_first.")
        if self.shards > 1 and self.model_platform != "lookup_table":
            raise ValueError("shards is for model_platform: lookup_table.")
        many = self.replicas and (self.replicas.min, self.replicas.max) != (1, 1)
        if self.isolation == "shared" and (many or self.resources.gpus):
            raise ValueError("isolation: shared cannot be used with replicas or GPUs.")
        return self


def _distinct(models: tuple[ModelConfig, ...]) -> tuple[ModelConfig, ...]:
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise ValueError(f"Illegal to list model {name} multiple times.")
    return models


Models = Annotated[tuple[ModelConfig, ...], AfterValidator(_distinct)]


class ModelList(Section):
    models: Models = ()
    defaults: dict[str, Any] = {}  # For the models under --model_root.

    @model_validator(mode="after")
    def _not_blank(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("It needs a `models:` list.")
        ModelConfig.read(self.defaults | {"name": "any", "base_path": "/any"}, "defaults: ")
        return self
