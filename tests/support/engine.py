"""Exports and loads models in the test's own process, and calls them as a replica does."""

import json
from collections import deque

import tensorflow as tf

from serving.config.models import BatchingConfig
from serving.core.calls import Call
from serving.engine.runner import Runner
from serving.engine.warmup import warm
from serving.loaders.base import LoadOptions, find_loader
from serving.sources.publish import check_export


def vector(dtype=tf.float32):
    return tf.TensorSpec([None], dtype, "x")


def export(path, function, spec=None, others=None, **held):
    """A signature from x to y. Numbers in `held` become variables, and all go to `function`."""
    module = tf.Module()
    plain = int | float | list
    module.held = {k: tf.Variable(v) if isinstance(v, plain) else v for k, v in held.items()}

    def traced(body):
        signature = [vector() if spec is None else spec]
        return tf.function(lambda x: {"y": body(x, **module.held)}, signature, autograph=False)

    functions = {"serving_default": function, **(others or {})}
    signatures = {name: traced(body) for name, body in functions.items() if body}
    tf.saved_model.save(module, str(path), signatures)
    return path


def load(path, platform="tensorflow", **settings):
    """The servable, and its note about optimization."""
    options = LoadOptions(**settings)
    check_export(path, platform, options)
    servable = find_loader(platform).load(path, options)
    return servable, servable.optimize(warm(Runner("m", 1, servable, options), path, options))


def run(servable, signature="serving_default", **inputs):
    return servable.run(signature, inputs, servable.signatures[signature].output_names)


def answer(runner, signature, inputs, batching=None, options=None, seconds=9, automatic=False):
    """The replies to one message, which has a call for each of `inputs`."""
    bodies = [json.dumps({"signature_name": signature, "inputs": each}).encode() for each in inputs]
    calls = deque(
        Call("rest/predict", memoryview(b), options, i, seconds) for i, b in enumerate(bodies)
    )
    done = deque()
    settings = None if batching is None else BatchingConfig(**batching).settings()
    runner.answer(calls, done, settings, automatic)
    return sorted(done, key=lambda reply: reply.index)


def outputs(replies):
    return [
        json.loads(reply.body)["outputs"] if not reply.code else reply.code for reply in replies
    ]


def batches(replies):
    """The callers' rows, and all rows, of each batch that ran."""
    return [batch for reply in replies if reply.extra for batch in reply.extra.batches]
