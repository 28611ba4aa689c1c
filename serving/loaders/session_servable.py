"""A SavedModel in a TensorFlow session, run through session callables."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from serving import machine
from serving.errors import ServingError, describe, invalid, unusable
from serving.loaders import custom_ops, freeze, runtime
from serving.loaders.base import LoadOptions, Servable
from serving.loaders.graph import Graph, node_name
from serving.loaders.session_config import (
    QUICK_SECONDS,
    TINY_SECONDS,
    may_want_one_thread,
    prefers_one_thread,
    session_config,
    wants_pool,
)
from serving.priority import at_normal_priority
from serving.protocol import protos
from serving.protocol.predict import Run
from serving.protocol.signature import (
    DEFAULT_SIGNATURE,
    STRING,
    Tensor,
    Tensors,
)

Compiled = Callable[[Sequence[Tensor]], list[Tensor]]
_FROZEN = "tenserve_frozen"
_MAX_CALLABLES = 256


class SessionServable(Servable):
    fresh_outputs = True

    def __init__(self, path: Path, graph: Graph, options: LoadOptions) -> None:
        custom_ops.load(options.op_libraries)
        custom_ops.check(graph.all_ops())
        self.signatures = {name: graph.signature(name) for name in graph.signatures}
        defs = protos.SignatureDefMap(signature_def=graph.meta.signature_def)
        self._signature_defs: bytes = defs.SerializeToString()
        self._feeds = {
            n: {k: v.name for k, v in d.inputs.items()} for n, d in graph.signatures.items()
        }
        self._fetches = {
            n: {k: v.name for k, v in d.outputs.items()} for n, d in graph.signatures.items()
        }
        self._graph: Graph | None = graph
        self._options = options
        self._frozen: set[str] = set()
        self._pooled: set[str] = set(self.signatures) if wants_pool(options) else set()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self._compiling = threading.Lock()
        self._path = path
        self._open(graph, session_config(options, machine.cpus()))

    def _open(self, graph: Graph, config: Any) -> None:
        self._compiled.clear()
        try:
            # A session starts thread pools, which inherit its priority.
            self._session = at_normal_priority(lambda: runtime.Session(config.SerializeToString()))
            self._restore(self._path, graph)
        except runtime.OpError as error:
            raise runtime.translate(error) from error

    def _restore(self, path: Path, graph: Graph) -> None:
        probes = protos.GraphDef()
        for name, node in graph.nodes.items():
            if node.op == "VarHandleOp":
                probes.node.add(name=f"{name}/tenserve_set", op="VarIsInitializedOp", input=[name])
                read = probes.node.add(
                    name=f"{name}/tenserve_read", op="ReadVariableOp", input=[name]
                )
                read.attr["dtype"].type = node.attr["dtype"].type
        self._session.extend(graph.meta.graph_def.SerializeToString() + probes.SerializeToString())
        feeds = {tensor: path / "assets" / name for tensor, name in graph.assets().items()}
        if graph.meta.HasField("saver_def") and (path / "variables/variables.index").exists():
            saver = graph.meta.saver_def
            prefix = {saver.filename_tensor_name: path / "variables/variables"}
            self._run_op(saver.restore_op_name, feeds | prefix)
        if init_op := graph.init_op():
            self._run_op(init_op, feeds)
        self._check_variables(graph)

    def _run_op(self, op: str, paths: dict[str, Path]) -> None:
        values = [np.array(bytes(path), STRING) for path in paths.values()]
        self._session.callable(paths, (), [node_name(op)])(values)

    def _check_variables(self, graph: Graph) -> None:
        if DEFAULT_SIGNATURE not in self.signatures:
            return
        if any(signature.writes_state for signature in self.signatures.values()):
            return  # A call may set them.
        names = [n.name for n in graph.reached(DEFAULT_SIGNATURE) if n.op == "VarHandleOp"]
        found = names and self._session.callable((), [f"{n}/tenserve_set:0" for n in names])(())
        if missing := [name for name, is_set in zip(names, found, strict=True) if not is_set]:
            raise unusable(
                f"The export lacks the values of {len(missing)} variables that {DEFAULT_SIGNATURE} "
                f"reads, such as {missing[0]}. tf.saved_model.save does that to a Keras 3 model "
                "inside a tf.Module: use model.export(path) or keras.export.ExportArchive."
            )

    def signature_defs(self) -> bytes:
        return self._signature_defs

    def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        try:
            compiled = self._compiled.get((signature, outputs)) or self._remember(
                (signature, outputs),
                [self._feeds[signature][name] for name in inputs],
                [self._fetches[signature][name] for name in outputs],
                signature,
            )
            results = compiled(tuple(inputs.values()))
        except runtime.OpError as error:
            raise runtime.translate(error) from error
        if len(results) == 1 and type(results[0]) is np.ndarray:
            return {outputs[0]: results[0]}
        return dict(zip(outputs, map(_as_array, results), strict=True))

    def run_together(self, runs: Sequence[Run]) -> list[Tensors]:
        feeds = {self._feeds[s][k]: v for s, inputs, _ in runs for k, v in inputs.items()}
        fetches = [self._fetches[s][name] for s, _, outputs in runs for name in outputs]
        key = (*feeds, None, *fetches)
        try:
            compiled = self._compiled.get(key) or self._remember(key, list(feeds), fetches, None)
            values = map(_as_array, compiled(tuple(feeds.values())))
        except runtime.OpError as error:
            raise runtime.translate(error) from error
        return [{name: next(values) for name in outputs} for _, _, outputs in runs]

    def _remember(
        self, key: tuple[Any, ...], feeds: list[str], fetches: list[str], signature: str | None
    ) -> Compiled:
        with self._compiling:
            if key not in self._compiled:
                if len(self._compiled) >= _MAX_CALLABLES:
                    self._compiled.popitem()  # The newest, so that the warmed ones stay.
                frozen, pooled = signature in self._frozen, signature in self._pooled
                self._compiled[key] = self._compile(feeds, fetches, frozen, pooled)
            return self._compiled[key]

    def _compile(
        self, feeds: list[str], fetches: list[str], frozen: bool, pooled: bool
    ) -> Compiled:
        if "" in feeds or "" in fetches:
            raise invalid("The signature has a sparse or ragged tensor, which the API cannot hold.")
        # A callable may not fetch a tensor twice, or one that it is fed.
        computed = [name for name in dict.fromkeys(fetches) if name not in feeds]
        prefix = f"{_FROZEN}/" if frozen else ""
        names = [prefix + name for name in feeds], [prefix + name for name in computed]
        call = self._session.callable(*names, inline=not pooled) if computed else lambda _: []
        places = [(computed + feeds).index(name) for name in fetches]

        if computed == fetches:
            return call

        def rearranged(values: Sequence[Tensor]) -> list[Tensor]:
            known = [*call(values), *values]
            return [known[place] for place in places]

        return rearranged

    def optimize(self, samples: Sequence[Run]) -> str:
        graph, self._graph = self._graph, None
        assert graph
        if any(signature.writes_state for signature in self.signatures.values()):
            return "not frozen: a signature writes state"
        samples = [run for run in samples if not graph.is_random(run[0])]
        self._choose_op_threads(graph, samples)
        note = "not frozen: turned off"
        if self._options.freeze:
            try:
                note = self._freeze(graph, samples)
            except (ServingError, runtime.OpError) as error:
                self._switch(self._frozen, set())
                note = f"not frozen: {describe(error)}"
        if not self._pooled:
            self._choose_pool(samples)
        return note

    def _switch(self, setting: set[str], signatures: set[str]) -> None:
        setting.clear()
        setting |= signatures
        self._compiled.clear()

    def _freeze(self, graph: Graph, samples: Sequence[Run]) -> str:
        if not samples:
            raise unusable("no warmup input gives a repeatable result to check against")
        sides = (*self._feeds.values(), *self._fetches.values())
        copy = freeze.inlined(graph, {node_name(t) for side in sides for t in side.values() if t})
        names = freeze.choose(copy)
        if not names:
            raise unusable("no variable is both small and only read")
        values = self._compile([], [f"{name}/tenserve_read:0" for name in names], False, False)(())
        freeze.rewrite(copy, dict(zip(names, map(_as_array, values), strict=True)))
        expected = [self.run(*run) for run in samples]
        self._session.extend(copy.SerializeToString(), _FROZEN)
        self._switch(self._frozen, {signature for signature, _, _ in samples})
        for run, outputs in zip(samples, expected, strict=True):
            if not all(map(freeze.within_rounding, outputs.values(), self.run(*run).values())):
                raise unusable(f"the results of {run[0]} would change")
        return f"froze {len(names)} variables ({sum(v.nbytes for v in values) / 1e6:.1f} MB)"

    def _choose_op_threads(self, graph: Graph, samples: Sequence[Run]) -> None:
        """A session's threads are fixed when it is made, so a change takes a second one."""
        size = sum(path.stat().st_size for path in self._path.rglob("*") if path.is_file())
        if not may_want_one_thread(self._options, machine.cpus(), size):
            return
        first, two = self._session, sum(map(self._time, samples))
        if TINY_SECONDS * len(samples) < two < 0.2:
            self._open(graph, session_config(replace(self._options, cpus=1), 1))
            if not prefers_one_thread(sum(map(self._time, samples)), two):
                self._session = first
                self._compiled.clear()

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


def _as_array(result: Any) -> Tensor:
    """A scalar comes back as a NumPy scalar or as bytes."""
    return np.asarray(result, STRING if type(result) is bytes else None)
