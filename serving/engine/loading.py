"""A version from storage to a warm Runner."""

import os
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from serving import memory
from serving.config.settings import parse_batching
from serving.core.calls import Batching, NotReplayed
from serving.core.reports import Staging
from serving.core.specs import Info, LoadError, SignatureInfo, Spec
from serving.core.tensors import Run
from serving.engine import ledger
from serving.engine.runner import Runner
from serving.engine.warmup import MADE_UP_SECONDS, WarmupError, warm
from serving.errors import Code, ServingError, describe, invalid
from serving.loaders.base import BATCHING_FILE, Servable, find_loader
from serving.loaders.calling import MODELS, Models
from serving.logs import engine_logger as logger
from serving.logs import traceback_of
from serving.sources.cache import staged
from serving.transport.nested import Client

_PASSING = (Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.ABORTED)


@dataclass(frozen=True)
class Folders:
    node: Path  # Of this server's processes on this node.
    machine: Path  # Of all this user's servers there.
    gateways: Path  # What the paths of its gateways' sockets start with.


@dataclass
class Loaded:
    runner: Runner
    info: Info
    files: ExitStack  # Closing it lets the cache delete the version.


class LoadFailed(Exception):
    def __init__(self, error: LoadError) -> None:
        super().__init__(error.message)
        self.error = error


def load(instance: str, spec: Spec, staging: Staging, folders: Folders, first: bool) -> Loaded:
    """`first`: no other version is in this process. Raises LoadFailed, and nothing else."""
    started, path = time.monotonic(), None
    size = 0 if spec.options.fans_out else spec.size // spec.options.shards
    cache = Path(staging.cache) if staging.cache else folders.node / "cache"
    try:
        with ExitStack() as files:
            MODELS.set(
                Models(spec.model, spec.version, spec.traits.uses, Client(folders.gateways).send)
            )
            if spec.options.fans_out:
                path = Path(files.enter_context(tempfile.TemporaryDirectory()))
            else:
                path = files.enter_context(staged(spec, cache, staging.cache_bytes))
            batching = _read_batching(path) if staging.read_batching else None
            with ledger.reserved(ledger.estimate(size, first), folders.machine / "ledger"):
                servable = find_loader(spec.platform).load(path, spec.options)
                runner, loaded = (
                    Runner(spec.model, spec.version, servable, spec.options),
                    time.monotonic(),
                )
                samples = warm(runner, path, spec.options)
                note = _optimize(servable, samples, folders.node / f"optimizing-{instance}")
                runner.automatic.warm(samples)
                if first:
                    _slim(servable, samples)
            info = Info(
                signature_defs=servable.signature_defs(),
                batching=batching,
                load_seconds=loaded - started,
                warmup_seconds=time.monotonic() - loaded,
                note=note,
                device=servable.device,
                placement=tuple(servable.placement),
                joins=bool(runner.automatic.signatures),
                signatures={name: _describe(servable, name) for name in servable.signatures},
            )
            return Loaded(runner, info, files.pop_all())
    except Exception as error:
        if not isinstance(error, ServingError) and path:
            logger.error(
                "%s version %d raised an exception as it loaded",
                spec.model,
                spec.version,
                extra=traceback_of(error),
            )
        code = error.code if isinstance(error, ServingError) else Code.UNKNOWN
        seconds = error.seconds if isinstance(error, WarmupError) else None
        passing = path is None or code in _PASSING or isinstance(error, OSError | MemoryError)
        raise LoadFailed(LoadError(code, describe(error), seconds, passing)) from error


def _read_batching(path: Path) -> Batching | None:
    if not (path / BATCHING_FILE).exists():
        return None
    try:
        return parse_batching((path / BATCHING_FILE).read_bytes()).settings()
    except ServingError as error:
        raise invalid(f"{BATCHING_FILE}: {error}") from error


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


def _slim(servable: Servable, samples: list[Run]) -> None:
    memory.unmap_start_up_code()
    for run in samples:  # So that no caller waits for the pages that a run needs.
        if not servable.signatures[run[0]].writes_state:
            with suppress(Exception, NotReplayed):
                servable.run_within(MADE_UP_SECONDS, [run])


def _describe(servable: Servable, name: str) -> SignatureInfo:
    signature = servable.signatures[name]
    effect = (signature.effect or "its platform says so") * signature.writes_state
    return SignatureInfo(
        signature.rows, effect, servable.problems.get(name, ""), signature.takes_bytes
    )
