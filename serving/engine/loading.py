"""A version from storage to a warm Runner."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from serving import machine
from serving.config.settings import parse_batching
from serving.engine.runner import Runner
from serving.engine.warmup import warm
from serving.errors import Code, ServingError, invalid
from serving.lifecycle.state import Info, Spec
from serving.loaders.base import find_loader
from serving.sources.cache import staged

BATCHING_FILE = "batching_params.pbtxt"
# What importing TensorFlow adds to a process, beyond the pages that processes share.
_RUNTIME_BYTES = 100 << 20


@dataclass(frozen=True)
class Staging:
    cache: Path | None  # None until the replica has chosen its node's folder.
    cache_bytes: int
    read_batching: bool


@dataclass
class Loaded:
    runner: Runner
    info: Info
    files: ExitStack  # Closing it lets the cache delete the version.


def check_memory(size: int, free: int, first_in_process: bool) -> None:
    needed = round(size * 1.1) + _RUNTIME_BYTES * first_in_process
    if needed > free:
        raise ServingError(
            Code.RESOURCE_EXHAUSTED,
            f"It needs about {needed / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free. "
            "Add memory, or accept a gap with `swap: unload_first`.",
        )


def load(spec: Spec, staging: Staging, first_in_process: bool) -> Loaded:
    started = time.monotonic()
    check_memory(spec.size, machine.free_memory(), first_in_process)
    with ExitStack() as files:
        assert staging.cache
        stage = staged(
            spec.base_path, spec.folder, spec.fingerprint, staging.cache, staging.cache_bytes
        )
        path = files.enter_context(stage)
        batching = None
        if staging.read_batching and (path / BATCHING_FILE).exists():
            try:
                batching = parse_batching((path / BATCHING_FILE).read_bytes())
            except ServingError as error:
                raise invalid(f"{BATCHING_FILE}: {error}") from error
        options = spec.options
        servable = find_loader(spec.platform).load(path, options)
        runner = Runner(spec.model, spec.version, servable, options)
        loaded = time.monotonic()
        note = servable.optimize(warm(runner, path, options))
        seconds = loaded - started, time.monotonic() - loaded
        return Loaded(
            runner, Info(servable.signature_defs(), batching, *seconds, note), files.pop_all()
        )
