"""A version's files, the settings that it is loaded with, and what a load finds."""

from dataclasses import dataclass, field

from serving.core.calls import Batching
from serving.core.routes import ModelSpec
from serving.core.tensors import Rows
from serving.errors import Code, redact


@dataclass(frozen=True)
class LoadOptions:
    """Every setting that takes a new load to change."""

    tags: tuple[str, ...] = ("serve",)
    freeze: bool = True
    op_libraries: tuple[str, ...] = ()
    prefer_tflite: bool = False
    session_config: bytes = b""  # A ConfigProto.
    cpus: float = 0.0
    gpu_memory_fraction: float = 0.0
    warmup: bool = True
    warmup_iterations: int = 1
    check_method_names: bool = False
    tensor_content: bool = False
    max_tensor_bytes: int = 1 << 30
    openvino: bool = True
    shards: int = 1
    shard: int | None = None  # Which of them to hold. With None, it only passes calls on to them.

    @property
    def fans_out(self) -> bool:
        return self.shards > 1 and self.shard is None


@dataclass(frozen=True)
class Inspection:
    stateful: bool | None = False  # None leaves it to the loaded signatures.
    uses_gpu: bool = False
    # The files that a load reads. None is all of them, but for what desktops and editors leave.
    used: frozenset[str] | None = field(default=None, compare=False)
    checksummed: frozenset[str] = frozenset()  # Files whose checksums another file holds.
    has_assets: bool = False  # It has files that would load even if they were cut short.
    uses: tuple[ModelSpec, ...] = ()  # The models that it calls.


@dataclass(frozen=True)
class Found:
    """A version's files, as the last poll saw them."""

    folder: str
    fingerprint: str  # Of what the files that it uses hold.
    size: int = 0
    changing: bool = False
    problem: str = ""
    traits: Inspection = field(default_factory=Inspection)
    stamp: str = ""  # Of when those files were written.
    format_1_fingerprint: str = ""
    unsettled: str = ""  # Why it may not have all arrived.


@dataclass(frozen=True)
class Listing:
    folders: dict[int, str] = field(default_factory=dict)
    found: dict[int, Found] = field(default_factory=dict)  # Only versions that matter are read.
    problem: str = ""
    listed_at: float = 0.0
    checked_at: float = 0.0  # When `found` was last read afresh.
    recovered_at: float = 0.0  # When a problem last ended.


@dataclass(frozen=True)
class Reservation:
    """What Ray sets aside for each replica. None leaves it to the flags."""

    cpus: float | None = None
    gpus: float | None = None
    memory: int | None = None
    accelerator_type: str | None = None

    def __bool__(self) -> bool:
        return bool(self.cpus or self.gpus or self.memory or self.accelerator_type)


@dataclass(frozen=True)
class Spec:
    """Everything that decides what a load gives. Where it differs, a new load is needed."""

    model: str
    version: int
    base_path: str
    folder: str
    fingerprint: str
    size: int
    traits: Inspection
    platform: str
    options: LoadOptions
    resources: Reservation
    isolation: str | None
    stamp: str = field(default="", compare=False)

    @property
    def shown_path(self) -> str:
        return redact(f"{self.base_path.rstrip('/')}/{self.folder}")


@dataclass(frozen=True)
class SignatureInfo:
    rows: Rows
    effect: str = ""  # What writes state.
    problem: str = ""  # Why it can never run.
    takes_bytes: bool = False


@dataclass(frozen=True)
class Info:
    """What a replica learned by loading."""

    signature_defs: bytes = b""
    batching: Batching | None = None  # From the version's own file.
    load_seconds: float = 0.0
    warmup_seconds: float = 0.0
    note: str = ""
    signatures: dict[str, SignatureInfo] = field(default_factory=dict)
    device: str = ""
    placement: tuple[str, ...] = ()
    joins: bool = False  # Some signature is batched unasked.

    @property
    def stateful(self) -> bool:
        return any(each.effect for each in self.signatures.values())


@dataclass(frozen=True)
class LoadError:
    code: Code
    message: str
    warmup_seconds: float | None = None  # If it was the warmup that failed.
    passing: bool = False  # The cause may be the store, the disk or memory, and not the files.
