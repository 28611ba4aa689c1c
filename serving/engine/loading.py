"""A version from storage to a warm Runner."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from serving import machine
from serving.config.settings import parse_batching
from serving.engine.runner import Runner
from serving.engine.warmup import warm
from serving.errors import Code, ServingError, describe, invalid
from serving.lifecycle.state import Info, SignatureInfo, Spec
from serving.loaders.base import BATCHING_FILE, Servable, find_loader
from serving.protocol.predict import Run
from serving.sources.cache import staged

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


def load(spec: Spec, staging: Staging, first_in_process: bool, notes: Path) -> Loaded:
    """`notes` starts the names of files that tell of a crash to the next load of this instance."""
    started = time.monotonic()
    check_memory(spec.size, machine.free_memory(), first_in_process)
    with ExitStack() as files:
        assert staging.cache
        path = files.enter_context(staged(spec, staging.cache, staging.cache_bytes))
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
        note = _optimize(servable, warm(runner, path, options), notes)
        info = Info(
            signature_defs=servable.signature_defs(),
            batching=batching,
            load_seconds=loaded - started,
            warmup_seconds=time.monotonic() - loaded,
            note=note,
            signatures={name: _describe(servable, name) for name in servable.signatures},
        )
        return Loaded(runner, info, files.pop_all())


def _optimize(servable: Servable, samples: list[Run], notes: Path) -> str:
    """A failure leaves the version as it was loaded. After a crash, the next process skips it."""
    for note in notes.parent.glob(f"{notes.name}.*"):
        if not psutil.pid_exists(int(note.suffix[1:])):
            note.unlink(missing_ok=True)
            return "not optimized: that crashed its process"
    own = notes.with_name(f"{notes.name}.{os.getpid()}")
    try:
        own.touch()
        return servable.optimize(samples)
    except Exception as error:
        return f"not optimized: {describe(error)}"
    finally:
        own.unlink(missing_ok=True)


def _describe(servable: Servable, name: str) -> SignatureInfo:
    signature = servable.signatures[name]
    effect = (signature.effect or "its platform says so") * signature.writes_state
    return SignatureInfo(signature.rows, effect, servable.problems.get(name, ""))
