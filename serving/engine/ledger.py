"""The memory that loads on this machine have reserved. Each holds a locked file while it runs."""

import fcntl
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from serving import machine
from serving.errors import Code, ServingError
from serving.locks import held_files, locked

# What importing TensorFlow adds to a process, beyond the pages that processes share.
_RUNTIME_BYTES = 100 << 20
_POLL_SECONDS = 0.2


def estimate(file_bytes: int, first_in_process: bool) -> int:
    return round(file_bytes * 1.1) + _RUNTIME_BYTES * first_in_process


@contextmanager
def reserved(needed: int, folder: Path) -> Iterator[None]:
    """Waits while other loads may need the same memory. Raises if there is too little anyway."""
    folder.mkdir(exist_ok=True)
    entry = folder / f"{needed} {uuid.uuid4().hex}"
    with ExitStack() as held:
        while True:
            with locked(folder / "lock", fcntl.LOCK_EX):
                others = sum(int(path.name.split()[0]) for path in held_files(folder, "* *"))
                if needed + others <= (free := machine.free_memory()):
                    held.enter_context(locked(entry, fcntl.LOCK_EX))
                    held.callback(entry.unlink)
                    break
            if not others:
                raise ServingError(
                    Code.RESOURCE_EXHAUSTED,
                    f"It needs about {needed / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free. "
                    "Add memory, or accept a gap with `swap: unload_first`.",
                )
            time.sleep(_POLL_SECONDS)  # Part of theirs is in use already: only their end will tell.
        yield
