"""A SavedModel in a TensorFlow session, run through session callables."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from serving import machine
from serving.core.calls import OpTime
from serving.core.tensors import STRING, Run, Tensor, Tensors
from serving.errors import ServingError
from serving.loaders.base import LoadOptions, Servable
from serving.loaders.tensorflow import (
    custom_ops,
    facts,
    freeze,
    restore,
    runnable,
    runtime,
    threads,
)
from serving.loaders.tensorflow.analysis import effects, loops
from serving.loaders.tensorflow.graph import Graph
from serving.loaders.tensorflow.optimizer import Optimizer, Plan, measure
from serving.loaders.tensorflow.runtime import Compiled
from serving.loaders.tensorflow.session_config import (
    TINY_SECONDS,
    add_open_ended_pool,
    may_want_one_thread,
    op_threads,
    prefers_one_thread,
    session_config,
    wants_pool,
)
from serving.priority import at_normal_priority
from serving.protocol import protos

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
        self._cpus = math.ceil(options.cpus) or machine.cpus()
        self._plans: dict[str | None, Plan] = {}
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
        return self._run_as_one(runs, partial(runtime.for_any_fetches, timed))

    def profile(self, run: Run, seconds: float) -> list[OpTime]:
        ops: list[OpTime] = []
        timed = partial(self._session.timed, seconds=seconds, pool=self._timed_pool, trace=ops)
        for _ in range(2):  # The first compiles it.
            ops.clear()
            self._run_as_one([run], partial(runtime.for_any_fetches, timed))
        return ops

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
                self._compiled[key] = self._compile(
                    feeds, fetches, self._plans.get(signature, Plan())
                )
            return self._compiled[key]

    def _compile(self, feeds: list[str], fetches: list[str], plan: Plan) -> Compiled:
        make = partial(self._session.compile, feeds, fetches, freeze.PREFIX * plan.frozen)
        if wants_pool(self._options) and not plan.split:
            return make(inline=False)
        cpus = op_threads(self._options) or self._cpus
        free = cpus > 1 and not op_threads(self._options)  # Whether the threads are ours to choose.
        alone = threads.ways_of(make, plan.pooled, free) if plan.tensorflow else []
        busy = alone[:1]
        if plan.split:
            wide, narrow = (threads.Way(*each) for each in plan.split.compile(fetches, make))
            alone, busy = [wide, *alone], [narrow if plan.split.network.is_small else wide, *busy]
            alone += [narrow] * (plan.split.network.is_small and cpus > 1)
            if plan.split.network.is_small and cpus > 2:  # A few calls may leave most cores idle.
                busy.append(wide)
        if len(alone) == len(busy) == 1 and alone == busy:
            return alone[0].run
        return threads.adapt(alone, busy, cpus if free else 1 << 20)

    def _follow(self, signature: str, plan: Plan) -> None:
        self._plans[signature] = plan
        self._compiled = {key: each for key, each in self._compiled.items() if key[0] != signature}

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
        cpus = op_threads(self._options) or self._cpus
        optimizer = Optimizer(
            self._session, graph, self.signatures, self._options, cpus, self.run, self._follow
        )
        notes, paged = [optimizer.freeze(samples)], None
        if self.device == "CPU":
            self.placement, paged = optimizer.split_signatures(samples)
        if self._cpus > 1 and not wants_pool(self._options):
            optimizer.choose_pool(samples)
        for run in samples:
            with suppress(ServingError):
                self.run(*run)
        for pages in (
            paged,
            *[plan.split and plan.split.network.paged for plan in self._plans.values()],
        ):
            if pages:
                pages.evict()
        return "; ".join([*notes, *self.placement])

    def _choose_op_threads(self, graph: Graph, samples: Sequence[Run]) -> None:
        """oneDNN's kernels use all of a session's threads, so fewer take a second session."""
        size = sum(path.stat().st_size for path in self._path.rglob("*") if path.is_file())
        if not (runtime.uses_onednn() and may_want_one_thread(self._options, self._cpus, size)):
            return
        first, two = self._session, sum(measure(self.run, run) for run in samples)
        if TINY_SECONDS * len(samples) < two < 0.2 and restore.is_repeatable(graph):
            second = self._open(graph, session_config(replace(self._options, cpus=1), 1))
            chosen = first
            try:
                self._session, self._compiled = second, {}
                one = sum(measure(self.run, run) for run in samples)
                chosen = second if prefers_one_thread(one, two) else first
            finally:
                self._session, self._compiled = chosen, {}


def _as_array(result: Any) -> Tensor:
    """A scalar comes back as a NumPy scalar or as bytes."""
    return np.asarray(result, STRING if type(result) is bytes else None)
