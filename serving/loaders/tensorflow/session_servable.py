"""A SavedModel in a TensorFlow session, run through session callables."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from serving import machine
from serving.core.tensors import STRING, Run, Tensor, Tensors, within_rounding
from serving.errors import ServingError, describe, unusable
from serving.loaders.base import LoadOptions, Servable
from serving.loaders.tensorflow import custom_ops, facts, freeze, restore, runnable, runtime
from serving.loaders.tensorflow.analysis import effects, loops
from serving.loaders.tensorflow.graph import Graph
from serving.loaders.tensorflow.session_config import (
    QUICK_SECONDS,
    TINY_SECONDS,
    add_open_ended_pool,
    may_want_one_thread,
    prefers_one_thread,
    session_config,
    wants_pool,
)
from serving.priority import at_normal_priority
from serving.protocol import protos

Compiled = Callable[[Sequence[Tensor]], list[Tensor]]
_MAX_CALLABLES = 256


class SessionServable(Servable):
    fresh_outputs = True

    def __init__(self, path: Path, graph: Graph, options: LoadOptions) -> None:
        custom_ops.load(options.op_libraries)
        custom_ops.provide(graph.all_ops())
        found = facts.analyse(graph, runtime.op_def)
        self.signatures, self._bodies = found.signatures, found.bodies
        self._looping = {
            name
            for name, signature in self.signatures.items()
            if signature.open_ended or loops.loops(found.bodies[name])
        }
        defs = protos.SignatureDefMap(signature_def=graph.meta.signature_def)
        self._signature_defs: bytes = defs.SerializeToString()
        self._feeds, self._fetches = graph.feeds, graph.fetches
        self._graph: Graph | None = graph
        self._options = options
        self._frozen: set[str] = set()
        self._pooled: set[str] = set(self.signatures) if wants_pool(options) else set()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self._compiling = threading.Lock()
        self._path = path
        self._session = self._open(graph, session_config(options, machine.cpus()))
        self.device = "GPU" if "GPU" in self._session.device_types() else "CPU"
        self.problems = restore.find_problems(self._session, found.bodies)

    def _open(self, graph: Graph, config: Any) -> runtime.Session:
        open_ended = any(signature.open_ended for signature in self.signatures.values())
        self._timed_pool = add_open_ended_pool(config, machine.cpus()) if open_ended else 0
        try:
            # A session starts thread pools, which inherit its priority.
            session = at_normal_priority(lambda: runtime.Session(config.SerializeToString()))
            restore.restore(session, self._path, graph)
        except runtime.ERRORS as error:
            raise runtime.translate(error) from error
        return session

    def signature_defs(self) -> bytes:
        return self._signature_defs

    def could_inputs_cause(self, signature: str, error: Exception) -> bool:
        return isinstance(error, ServingError) and runnable.could_inputs_cause(
            error, self.signatures[signature], self._bodies.get(signature)
        )

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        try:
            compiled = self._compiled.get((signature, outputs)) or self._remember(
                (signature, outputs),
                [self._feeds[signature][name] for name in inputs],
                [self._fetches[signature][name] for name in outputs],
                signature,
            )
            results = compiled(tuple(inputs.values()))
        except runtime.ERRORS as error:
            raise runtime.translate(error) from error
        if len(results) == 1 and type(results[0]) is np.ndarray:
            return {outputs[0]: results[0]}
        return dict(zip(outputs, map(_as_array, results), strict=True))

    def run_together(self, runs: Sequence[Run]) -> list[Tensors]:
        def prepare(feeds: list[str], fetches: list[str]) -> Compiled:
            key = (*feeds, None, *fetches)
            return self._compiled.get(key) or self._remember(key, feeds, fetches, None)

        return self._run_as_one(runs, prepare)

    def run_within(self, seconds: float, runs: Sequence[Run]) -> list[Tensors]:
        if self._looping.isdisjoint(signature for signature, _, _ in runs):
            return [self.run(*runs[0])] if len(runs) == 1 else self.run_together(runs)
        timed = partial(self._session.timed, seconds=seconds, pool=self._timed_pool)
        return self._run_as_one(runs, partial(_compile, timed))

    def _run_as_one(
        self, runs: Sequence[Run], prepare: Callable[[list[str], list[str]], Compiled]
    ) -> list[Tensors]:
        feeds = {self._feeds[s][k]: v for s, inputs, _ in runs for k, v in inputs.items()}
        fetches = [self._fetches[s][name] for s, _, outputs in runs for name in outputs]
        try:
            values = map(_as_array, prepare(list(feeds), fetches)(tuple(feeds.values())))
        except runtime.ERRORS as error:
            raise runtime.translate(error) from error
        return [{name: next(values) for name in outputs} for _, _, outputs in runs]

    def _remember(
        self, key: tuple[Any, ...], feeds: list[str], fetches: list[str], signature: str | None
    ) -> Compiled:
        with self._compiling:
            if key not in self._compiled:
                if len(self._compiled) >= _MAX_CALLABLES:
                    self._compiled.popitem()  # The newest, so that the warmed ones stay.
                make = partial(self._session.callable, inline=signature not in self._pooled)
                prefix = f"{freeze.PREFIX}/" * (signature in self._frozen)
                self._compiled[key] = _compile(make, feeds, fetches, prefix)
            return self._compiled[key]

    def optimize(self, samples: Sequence[Run]) -> str:
        graph, bodies, self._graph, self._bodies = self._graph, self._bodies, None, {}
        assert graph
        if any(signature.writes_state for signature in self.signatures.values()):
            return "not frozen: a signature writes state"
        samples = [
            run
            for run in samples
            if not self.signatures[run[0]].open_ended
            and not any(node.op in effects.DRAWS for node in bodies[run[0]].walk())
        ]
        with suppress(Exception):
            self._choose_op_threads(graph, samples)
        try:
            note = self._freeze(graph, samples)
        except Exception as error:
            self._switch(self._frozen, set())
            note = f"not frozen: {describe(error)}"
        if not self._pooled:
            try:
                self._choose_pool(samples)
            except Exception:
                self._switch(self._pooled, set())
        return note

    def _switch(self, setting: set[str], signatures: set[str]) -> None:
        setting.clear()
        setting |= signatures
        self._compiled.clear()

    def _freeze(self, graph: Graph, samples: Sequence[Run]) -> str:
        if not self._options.freeze:
            raise unusable("turned off")
        if not samples:
            raise unusable("no warmup input gives a repeatable result to check against")
        expected = [self.run(*run) for run in samples]
        constants = freeze.add_frozen_copy(self._session, graph)
        self._switch(self._frozen, {signature for signature, _, _ in samples})
        for run, outputs in zip(samples, expected, strict=True):
            if not within_rounding(outputs, self.run(*run)):
                raise unusable(f"the results of {run[0]} would change")
        return f"froze {len(constants)} weights ({sum(c.nbytes for c in constants) / 1e6:.1f} MB)"

    def _choose_op_threads(self, graph: Graph, samples: Sequence[Run]) -> None:
        """A session's threads are fixed when it is made, so a change takes a second one."""
        size = sum(path.stat().st_size for path in self._path.rglob("*") if path.is_file())
        if not may_want_one_thread(self._options, machine.cpus(), size):
            return
        first, two = self._session, sum(map(self._time, samples))
        if TINY_SECONDS * len(samples) < two < 0.2 and restore.is_repeatable(graph):
            second = self._open(graph, session_config(replace(self._options, cpus=1), 1))
            chosen = first
            try:
                self._session, self._compiled = second, {}
                chosen = second if prefers_one_thread(sum(map(self._time, samples)), two) else first
            finally:
                self._session, self._compiled = chosen, {}

    def _choose_pool(self, samples: Sequence[Run]) -> None:
        """Give the inter-op pool to the signatures that it makes clearly faster: wide graphs."""
        runs = {run[0]: run for run in samples}
        inline = {name: self._time(run) for name, run in runs.items()}
        slow = {name for name, seconds in inline.items() if QUICK_SECONDS < seconds < 0.5}
        if slow and machine.cpus() > 1:
            self._switch(self._pooled, slow)
            self._switch(self._pooled, {n for n in slow if self._time(runs[n]) < 0.7 * inline[n]})
        for run in runs.values():
            self.run(*run)

    def _time(self, run: Run) -> float:
        best = np.inf
        for _ in range(4):
            started = time.perf_counter()
            self.run(*run)
            best = min(best, time.perf_counter() - started)
        return best


def _compile(
    make: Callable[[list[str], list[str]], Compiled],
    feeds: list[str],
    fetches: list[str],
    prefix: str = "",
) -> Compiled:
    # A session may not fetch a tensor twice, or one that it is fed.
    computed = [name for name in dict.fromkeys(fetches) if name not in feeds]
    names = [prefix + name for name in feeds], [prefix + name for name in computed]
    call = make(*names) if computed else lambda _: []
    if computed == fetches:
        return call
    places = [(computed + feeds).index(name) for name in fetches]

    def rearranged(values: Sequence[Tensor]) -> list[Tensor]:
        known = [*call(values), *values]
        return [known[place] for place in places]

    return rearranged


def _as_array(result: Any) -> Tensor:
    """A scalar comes back as a NumPy scalar or as bytes."""
    return np.asarray(result, STRING if type(result) is bytes else None)
