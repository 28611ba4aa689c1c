"""Runs a version before any client does."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from serving.engine.requests import LOGGED_METHODS
from serving.engine.runner import Runner
from serving.errors import Code, ServingError, invalid
from serving.loaders.base import LoadOptions
from serving.protocol import protos, tfrecord
from serving.protocol.messages import Method
from serving.protocol.predict import Run
from serving.protocol.signature import example_tensor

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
MAX_RECORDS = 1000
_SAMPLES_PER_SIGNATURE = 4
_MAX_GENERATED_VALUES = 1 << 25


class WarmupError(ServingError):
    seconds: float


def read_records(data: bytes) -> Iterator[tuple[Method, bytes]]:
    records = list(islice(tfrecord.decode(data), MAX_RECORDS + 1))
    if len(records) > MAX_RECORDS:
        raise invalid(f"It has more than {MAX_RECORDS} records.")
    for record in records:
        log = protos.parse(protos.PredictionLog, record)
        if kind := log.WhichOneof("log_type"):
            if kind not in LOGGED_METHODS:
                raise ServingError(Code.UNIMPLEMENTED, f"A {kind} cannot be used for warmup.")
            yield LOGGED_METHODS[kind], getattr(log, kind).request.SerializeToString()


def warm(runner: Runner, path: Path, options: LoadOptions) -> list[Run]:
    """Returns a few of the runs that worked."""
    if not options.warmup:
        return []
    if not (path / WARMUP_FILE).exists():
        return list(_warm_on_generated(runner))
    samples: list[Run] = []
    started = time.monotonic()
    try:
        for method, body in read_records((path / WARMUP_FILE).read_bytes()):
            request = runner.codec.decode(method, body)
            for _ in range(options.warmup_iterations):
                runner.codec.encode(request, runner.run(request))
            for run in request.runs:
                if sum(sample[0] == run[0] for sample in samples) < _SAMPLES_PER_SIGNATURE:
                    samples.append(run)
    except ServingError as error:
        failure = WarmupError(error.code, f"Warmup from {WARMUP_FILE} failed: {error}")
        failure.seconds = time.monotonic() - started
        raise failure from error
    return samples


def _warm_on_generated(runner: Runner) -> Iterator[Run]:
    for name, signature in runner.servable.signatures.items():
        specs = signature.inputs
        sizes = [abs(math.prod(spec.shape or ())) for spec in specs.values()]
        if signature.writes_state or sum(sizes) > _MAX_GENERATED_VALUES:
            continue
        with suppress(Exception):  # A model need not accept inputs that were made up.
            inputs = {k: signature.defaults.get(k, example_tensor(v)) for k, v in specs.items()}
            run = name, inputs, tuple(signature.outputs)
            runner.servable.run(*run)
            yield run
