"""Runs a version before any client does."""

import base64
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from serving.core.calls import NotReplayed
from serving.core.tensors import DEFAULT_SIGNATURE, STRING, Run, example_tensor
from serving.engine.runner import Runner
from serving.errors import ServingError, describe, invalid, unusable
from serving.loaders.base import WARMUP_FILE, LoadOptions, Servable
from serving.loaders.calling import CALLER, Caller
from serving.protocol import tfrecord
from serving.protocol.tfs import prediction_log
from serving.protocol.tfs.prediction_log import MAX_RECORDS

_SAMPLES_PER_SIGNATURE = 4
_MAX_GENERATED_VALUES = 1 << 25
MADE_UP_SECONDS = 10.0
_PARTS_SECONDS = 120.0  # For all that a warmup asks of other models.
_UNLIMITED = 1e9  # But for --load_timeout_seconds.
_IMAGE_OP = re.compile(r"decode_?(jpeg|png|image)", re.IGNORECASE)
# One gray pixel, as a PNG. Each of TensorFlow's image ops reads it.
_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNoaGgAAAMEAYFL09IQAAAAAElFTkSuQmCC"
)


class WarmupError(ServingError):
    seconds: float


def read_records(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Each request, with the name of its codec."""
    records = list(islice(tfrecord.decode(data), MAX_RECORDS + 1))
    if len(records) > MAX_RECORDS:
        raise invalid(f"It has more than {MAX_RECORDS} records.")
    return filter(None, map(prediction_log.read, records))


def warm(runner: Runner, path: Path, options: LoadOptions) -> list[Run]:
    """Returns a few of the runs that worked. Raises if the version could never answer."""
    servable, samples = runner.servable, []
    _check_problems(servable)
    CALLER.set(Caller(time.monotonic() + _PARTS_SECONDS, replay=True))
    if options.warmup and (path / WARMUP_FILE).exists():
        samples = _replay(runner, path, options)
    elif options.warmup:
        samples = list(_warm_on_generated(servable))
        _check_problems(servable)
    return samples


def _check_problems(servable: Servable) -> None:
    """An export may have a signature that is not meant to be served, so one alone is no failure."""
    problems = servable.problems
    if problems and (DEFAULT_SIGNATURE in problems or len(problems) == len(servable.signatures)):
        name = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in problems else min(problems)
        raise unusable(f"The signature {name} can never run. {problems[name]}")


def _replay(runner: Runner, path: Path, options: LoadOptions) -> list[Run]:
    samples: list[Run] = []
    started = time.monotonic()
    try:
        for name, body in read_records((path / WARMUP_FILE).read_bytes()):
            request = (codec := runner.codecs[name]).decode(body)
            for _ in range(options.warmup_iterations):
                with suppress(NotReplayed):
                    codec.encode(request, runner.run(request, _UNLIMITED))
            for run in request.runs:
                if sum(sample[0] == run[0] for sample in samples) < _SAMPLES_PER_SIGNATURE:
                    samples.append(run)
    except ServingError as error:
        failure = WarmupError(error.code, f"Warmup from {WARMUP_FILE} failed: {error}")
        failure.seconds = time.monotonic() - started
        raise failure from error
    return samples


def _warm_on_generated(servable: Servable) -> Iterator[Run]:
    for name, signature in servable.signatures.items():
        specs = signature.inputs
        sizes = [abs(math.prod(spec.shape or ())) for spec in specs.values()]
        unsuited = any(spec.dtype is None for spec in specs.values()) or name in servable.problems
        if unsuited or signature.writes_state or sum(sizes) > _MAX_GENERATED_VALUES:
            continue
        inputs = {k: signature.defaults.get(k, example_tensor(v)) for k, v in specs.items()}
        run = name, inputs, tuple(signature.outputs)
        try:
            servable.run_within(MADE_UP_SECONDS, [run])
        except NotReplayed:
            continue
        except Exception as error:
            if not servable.could_inputs_cause(name, error):
                servable.problems = {**servable.problems, name: describe(error)}
            elif _IMAGE_OP.search(str(error)):
                yield from _warm_on_an_image(servable, run)
        else:
            yield run


def _warm_on_an_image(servable: Servable, run: Run) -> Iterator[Run]:
    signature, inputs, outputs = run
    images = {k: np.full(v.shape, _PIXEL, STRING) for k, v in inputs.items() if v.dtype == STRING}
    with suppress(Exception):
        servable.run_within(MADE_UP_SECONDS, [run := (signature, inputs | images, outputs)])
        yield run
