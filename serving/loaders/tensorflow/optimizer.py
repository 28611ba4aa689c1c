"""Chooses, at load, how each signature of a stateless SavedModel runs fastest."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from serving.core.tensors import Independence, Run, Signature, Tensors, is_float, within_rounding
from serving.errors import ServingError, describe, unusable
from serving.loaders.base import LoadOptions
from serving.loaders.tensorflow import copies, freeze, offload, openvino, runtime
from serving.loaders.tensorflow.graph import Graph
from serving.loaders.tensorflow.paged import Paged
from serving.loaders.tensorflow.session_config import wants_bfloat16

# Below this run time, handing work to other threads or another runtime costs more than it saves.
_QUICK_SECONDS = 0.0003
_SLOW_SECONDS = 0.5
_BATCHED_SECONDS, _BATCH_ROWS = 0.002, 32  # A quicker run will often be part of such a batch.
_POOL_GAIN, _OPENVINO_GAIN, _CLEAR_GAIN = 0.8, 0.95, 0.7
_MAX_BFLOAT16_ERROR = 0.25
_TYPICAL_LENGTH = 32  # Of a sequence.


@dataclass(frozen=True)
class Plan:
    """How one signature runs."""

    frozen: bool = False
    pooled: bool = False  # A lone call may run its ops side by side.
    split: offload.Split | None = None
    tensorflow: bool = True  # TensorFlow alone is among the ways to run it.


@dataclass
class Optimizer:
    session: runtime.Session
    graph: Graph
    signatures: Mapping[str, Signature]
    options: LoadOptions
    cpus: int
    run: Callable[..., Tensors]
    follow: Callable[[str, Plan], None]  # Has `run` use a plan from now on.
    plans: dict[str, Plan] = field(default_factory=dict)
    _inlined: Any = None

    def _set(self, signature: str, **changes: Any) -> None:
        self.plans[signature] = replace(self.plans.get(signature, Plan()), **changes)
        self.follow(signature, self.plans[signature])

    def _copy(self) -> Any:
        self._inlined = self._inlined or copies.inlined(self.graph)
        return self._inlined

    def freeze(self, samples: Sequence[Run]) -> str:
        try:
            if not self.options.freeze:
                raise unusable("turned off")
            if not samples:
                raise unusable("no warmup input gives a repeatable result to check against")
            if not any(node.op == "VarHandleOp" for node in self.graph.nodes.values()):
                raise unusable("it has no resource variables")
            expected = [self.run(*run) for run in samples]
            constants = freeze.add_frozen_copy(self.session, self.graph, self._copy())
            for signature in {run[0] for run in samples}:
                self._set(signature, frozen=True)
            self._check(samples, expected)
        except Exception as error:
            for signature in list(self.plans):
                self._set(signature, frozen=False)
            return f"not frozen: {describe(error)}"
        return f"froze {len(constants)} weights ({sum(c.nbytes for c in constants) / 1e6:.1f} MB)"

    def _check(self, samples: Sequence[Run], expected: list[Tensors]) -> None:
        for run, outputs in zip(samples, expected, strict=True):
            if not within_rounding(outputs, self.run(*run)):
                raise unusable(f"the results of {run[0]} would change")

    def split_signatures(self, samples: Sequence[Run]) -> tuple[list[str], Paged | None]:
        """Give OpenVINO the dense regions that it runs faster. Returns a note on each."""
        if not (self.options.openvino and openvino.is_installed()):
            return [], None
        converter, notes = None, []
        for name in dict.fromkeys(run[0] for run in samples):
            runs = [run for run in samples if run[0] == name]
            try:
                runs = self._typical(runs)
                if runs and (timed := self._to_time(runs[0])):
                    converter = converter or offload.Converter(
                        self.session, self.graph, self._copy(), self.cpus
                    )
                    notes.append(f"{name}: {self._try_openvino(converter, runs, timed)}")
            except Exception as error:
                self._set(name, split=None, tensorflow=True)
                notes.append(f"{name}: all on TensorFlow, because {describe(error)[:300]}")
        paged, splits = (
            None,
            [plan.split for plan in self.plans.values() if plan.split and not plan.tensorflow],
        )
        if converter and splits:
            with suppress(Exception):
                paged = offload.page_out(converter, splits)
        return notes, paged

    def _typical(self, runs: list[Run]) -> list[Run]:
        """A made-up input has the size 1 wherever its signature leaves that open."""
        name, inputs, outputs = runs[0]
        free = _free_axes(self.signatures[name], inputs)
        if free is None:
            return []
        if all(inputs[key].shape[axis] > 1 for key, axes in free.items() for axis in axes):
            return runs
        if any(len(axes) > 1 for axes in free.values()):
            return []  # An image could have any size.
        longer = dict(inputs)
        for key, (axis,) in free.items():
            # As a mask, zeros would hide every token.
            token = np.ones_like(inputs[key]) if inputs[key].dtype.kind in "biu" else inputs[key]
            longer[key] = token.take([0] * _TYPICAL_LENGTH, axis)
        return [(name, longer, outputs)]

    def _shorter(self, run: Run) -> list[Run]:
        """For a model of sequences, the same run one step shorter, if that works."""
        name, inputs, outputs = run
        free = _free_axes(self.signatures[name], inputs)
        if free and all(len(axes) == 1 for axes in free.values()):
            cut = {key: np.delete(inputs[key], -1, axes[0]) for key, axes in free.items()}
            with suppress(ServingError):
                self.run(*(shorter := (name, inputs | cut, outputs)))
                return [shorter]
        return []

    def _to_time(self, run: Run) -> dict[int, Run]:
        """By their rows, the sample and a batch of it. Empty if both are too quick to gain."""
        name, inputs, outputs = run
        runs, seconds = (
            {len(np.atleast_1d(next(iter(inputs.values())))): run},
            measure(self.run, run),
        )
        if seconds < _BATCHED_SECONDS and self.signatures[name].rows.verdict is Independence.PROVEN:
            batch = {key: np.repeat(tensor[:1], _BATCH_ROWS, 0) for key, tensor in inputs.items()}
            runs[_BATCH_ROWS] = name, batch, outputs
            seconds = max(seconds, measure(self.run, runs[_BATCH_ROWS]))
        return runs if seconds > _QUICK_SECONDS else {}

    def _try_openvino(
        self, converter: offload.Converter, runs: list[Run], timed: dict[int, Run]
    ) -> str:
        name, shorter = runs[0][0], self._shorter(runs[0])
        samples = [list(run[1].values()) for run in (runs[0], *shorter)]
        runs = runs + shorter + list(timed.values())[1:]
        expected = [self.run(*run) for run in runs]
        before = {rows: measure(self.run, run) for rows, run in timed.items()}
        split = offload.Split(converter, name, samples)
        self._set(name, split=split, tensorflow=False)
        precision = "float32"
        if wants_bfloat16(self.options) and openvino.has_bfloat16():
            exact = [self.run(*run) for run in runs]
            split.use_bfloat16(converter)
            error = max(map(_largest_error, exact, [self.run(*run) for run in runs]))
            if not error <= _MAX_BFLOAT16_ERROR:
                raise unusable(f"bfloat16 on OpenVINO is off by {error:.0%}")
            precision = f"bfloat16, off by up to {error:.2%} of the largest output"
        else:
            self._check(runs, expected)
        after = {rows: measure(self.run, run) for rows, run in timed.items()}
        wins = [rows for rows in timed if after[rows] < _OPENVINO_GAIN * before[rows]]
        if split.network.is_small and any(
            plan.split and plan.split.network is split.network
            for key, plan in self.plans.items()
            if key != name
        ):
            wins = wins or list(timed)  # It is in memory anyway, and real calls will decide.
        if not wins or (len(wins) < len(timed) and not split.network.is_small):
            raise unusable("OpenVINO is no faster")
        # Where it is not clearly faster at every size, each size is timed on real calls.
        close = any(after[rows] > _CLEAR_GAIN * before[rows] for rows in timed)
        self._set(name, tensorflow=close and split.network.is_small and precision == "float32")
        rows = wins[0]
        times = f"{after[rows] * 1e3:.1f} ms against {before[rows] * 1e3:.1f} for a batch of {rows}"
        where = ", where that is faster" * self.plans[name].tensorflow
        return f"{len(split.cut.nodes)} dense ops on OpenVINO{where} ({precision}; {times})"

    def choose_pool(self, samples: Sequence[Run]) -> None:
        """Offer the inter-op pool to the signatures that it makes clearly faster: wide graphs."""
        for name, run in {run[0]: run for run in samples}.items():
            plan = self.plans.get(name, Plan())
            with suppress(Exception):
                if (
                    not plan.split
                    and _QUICK_SECONDS < (inline := measure(self.run, run)) < _SLOW_SECONDS
                ):
                    feeds, fetches = self.graph.feeds[name], self.graph.fetches[name]
                    pooled = self.session.compile(
                        list(feeds.values()),
                        [fetches[output] for output in run[2]],
                        freeze.PREFIX * plan.frozen,
                        inline=False,
                    )
                    if measure(pooled, [tuple(run[1].values())]) < _POOL_GAIN * inline:
                        self._set(name, pooled=True)


def measure(function: Callable[..., object], arguments: Sequence[Any]) -> float:
    """The least time of a few calls."""
    best, spent = np.inf, 0.0
    for number in range(8):
        started = time.perf_counter()
        function(*arguments)
        seconds = time.perf_counter() - started
        best, spent = min(best, seconds), spent + seconds * bool(number)
        if spent > 0.2:
            break
    return best


def _free_axes(signature: Signature, inputs: Tensors) -> dict[str, list[int]] | None:
    """For each input that has any, the axes past the first that may have any size."""
    free = {}
    for name, tensor in inputs.items():
        if (declared := signature.inputs[name].shape) is None:
            return None
        if axes := [axis for axis, size in enumerate(declared[: tensor.ndim]) if axis and size < 0]:
            free[name] = axes
    return free


def _largest_error(expected: Tensors, got: Tensors) -> float:
    errors = [
        np.abs(got[name] - each).max() / (np.abs(each).max() or 1)
        for name, each in expected.items()
        if is_float(each.dtype) and each.size
    ]
    return float(max(errors, default=0))
