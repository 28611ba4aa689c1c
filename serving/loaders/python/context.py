"""What a Python model is given: its folder, and the other models."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serving.loaders.calling import CALLER, MODELS, Caller

_PARALLEL_CALLS = 256


class Context:
    def __init__(self, path: Path) -> None:
        self.path, self._models = path, MODELS.get()
        self.name, self.version = self._models.name, self._models.version
        self._callers: list[Caller] = []
        self._threads = ThreadPoolExecutor(_PARALLEL_CALLS)

    def predict(self, name: str, inputs: Mapping[str, Any], signature: str = "") -> Any:
        """Another model's outputs. In a coroutine, await it."""
        arguments = self._caller(), name, inputs, signature
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        if loop:
            return loop.run_in_executor(self._threads, self._models.predict, *arguments)
        return self._models.predict(*arguments)

    def _caller(self) -> Caller:
        """A thread that the model started acts for any of the calls that are running."""
        if own := CALLER.get(None):
            return own
        if not (callers := list(self._callers)):
            return Caller()
        return Caller(
            deadline=max(each.deadline for each in callers),
            chain=tuple({name: None for each in callers for name in each.chain}),
            replay=any(each.replay for each in callers),
            trace=callers[0].trace * (len(callers) == 1),
        )


@contextmanager
def answering(context: Context, caller: Caller) -> Iterator[None]:
    context._callers.append(caller)
    try:
        yield
    finally:
        context._callers.remove(caller)
