"""Runs a user's Model class, whose `predict` is a function, a coroutine or a generator."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from serving.core.calls import TIMED_OUT
from serving.core.tensors import DEFAULT_SIGNATURE, PROVEN, Independence, Rows, Signature, Tensors
from serving.errors import Code, ServingError, unusable
from serving.loaders.base import Servable
from serving.loaders.calling import CALLER, Caller
from serving.loaders.python import declared
from serving.loaders.python.context import Context, answering

_END = object()
_LATE = ServingError(Code.DEADLINE_EXCEEDED, "The model did not answer in time.")


class PythonServable(Servable):
    calls_models = fresh_outputs = True

    def __init__(self, kind: Any, path: Path) -> None:
        self._context = Context(path)
        model = kind() if kind.__init__ is object.__init__ else kind(self._context)
        inputs, outputs = (
            declared.read_specs(model, "inputs"),
            declared.read_specs(model, "outputs"),
        )
        try:
            inspect.signature(predict := model.predict).bind(**inputs)
        except (AttributeError, TypeError) as error:
            raise unusable(
                f"Model needs a method predict(self, {', '.join(inputs)}): {error}."
            ) from error
        row_wise = getattr(model, "row_wise", False) is True
        stateless = row_wise or getattr(model, "stateless", False) is True
        self._predict, self._loop = predict, None
        if inspect.iscoroutinefunction(predict) or inspect.isasyncgenfunction(predict):
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        # Its author may not have thought of threads. Coroutines take turns by themselves.
        self._one_at_a_time = nullcontext() if stateless or self._loop else threading.Lock()
        self._signature = Signature(
            inputs,
            outputs,
            writes_state=not stateless,
            effect="it does not declare `stateless = True`" * (not stateless),
            rows=PROVEN
            if row_wise
            else Rows(Independence.MIXED, "it does not declare `row_wise = True`"),
            streams=inspect.isgeneratorfunction(predict) or inspect.isasyncgenfunction(predict),
        )
        self.signatures = {DEFAULT_SIGNATURE: self._signature}

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        if self._signature.streams:  # Only a warmup does this.
            results = self.stream(signature, inputs, outputs)
            first = next(results, {})
            results.close()
            return first
        given = declared.own_inputs(self._signature.inputs, inputs)
        return self._step(partial(self._predict, **given), outputs) or {}

    def stream(
        self, signature: str, inputs: Tensors, outputs: tuple[str, ...]
    ) -> Generator[Tensors, None, None]:
        results = self._predict(**declared.own_inputs(self._signature.inputs, inputs))
        advance = partial(anext if self._loop else next, results, _END)
        try:
            while found := self._step(advance, outputs):
                yield found
        finally:
            with self._one_at_a_time:
                self._wait(results.aclose, Caller()) if self._loop else results.close()

    def _step(self, step: Callable[[], Any], outputs: tuple[str, ...]) -> Tensors | None:
        """None at the end of a generator."""
        caller = CALLER.get(None) or Caller()
        with self._one_at_a_time, answering(self._context, caller):
            if time.monotonic() > caller.deadline:
                raise ServingError(TIMED_OUT.code, TIMED_OUT.message)
            try:
                result = self._wait(step, caller) if self._loop else step()
            except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
                raise RuntimeError(f"predict ended with {type(error).__name__}") from error
            if result is _END:
                return None
            return declared.checked_outputs(self._signature.outputs, result, outputs)

    def _wait(self, step: Callable[[], Awaitable[Any]], caller: Caller) -> Any:
        """A coroutine is cancelled at its caller's deadline."""

        async def guarded() -> tuple[Any, BaseException | None]:
            try:
                async with asyncio.timeout(caller.deadline - time.monotonic()) as limit:
                    return await step(), None
            except BaseException as error:  # A SystemExit would stop the loop.
                return None, ServingError(_LATE.code, _LATE.message) if limit.expired() else error

        assert self._loop
        result, error = asyncio.run_coroutine_threadsafe(guarded(), self._loop).result()
        if error:
            raise error
        return result
