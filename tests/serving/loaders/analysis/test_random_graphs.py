"""*Proven* must never be wrong. ROW_SEEDS=20000 searches for longer."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from serving.core.tensors import Independence, TensorSpec
from serving.loaders.tensorflow import runtime
from serving.loaders.tensorflow.analysis.program import closure, link, operands
from serving.loaders.tensorflow.analysis.rows.op import RULES
from serving.loaders.tensorflow.analysis.rows.verdict import follow_rows
from tests.serving.loaders.analysis.random_graphs import INPUTS, Builder, feed, v1

SPECS = {name: TensorSpec(None, shape) for name, (_, shape) in INPUTS.items()}
CALLERS = (1, 1), (1, 2), (2, 1, 1), (1, 1, 1), (2, 2)
# Vectorized, the first may round another way, and the second would then make a step of that.
ROUNDED = """Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh
    Atanh Erf Erfc Erfinv Lgamma Digamma Sigmoid Elu Selu Softplus Softmax LogSoftmax Pow Xlogy
    Atan2 LRN EuclideanNorm CumulativeLogsumexp ComplexAbs FusedBatchNorm FusedBatchNormV2
    FusedBatchNormV3 Reciprocal Inv"""
STEPPED = """Floor Ceil Round Rint Sign Cast FloorDiv FloorMod Less LessEqual Greater GreaterEqual
    Equal NotEqual ArgMax ArgMin TopKV2 Bucketize AsString IsNan IsInf IsFinite Reciprocal Inv
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars"""
# Each is the first seed to try some rule. A change to the graphs needs a new search.
RARE_RULES = 142, 146, 161, 165, 178, 182, 193, 245, 263, 331, 395, 539, 840
CONFIG = v1.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True


def proven(graph, builder):
    """The tensors that are, each with the nodes that it needs."""
    graph_def = graph.as_graph_def()
    for tensor in builder.made:
        if isinstance(tensor, tf.Tensor) and tensor.op.type != "Placeholder":
            body = link(graph_def, INPUTS, [tensor.name], runtime.op_def)
            if follow_rows(body, SPECS).verdict is Independence.PROVEN:
                checks = [(node, 0) for node in body.walk() if node.op == "Assert"]
                yield tensor, {node for node, _ in closure(body.results + checks, operands)}


def check(seed):
    """Returns the ops of the proven tensors whose joined run succeeded."""
    tried = Counter()
    with tf.Graph().as_default() as graph:
        builder = Builder(seed)
        builder.grow(25)
        tensors, rng = list(proven(graph, builder)), builder.rng
        with v1.Session(config=CONFIG) as session:
            session.run([v1.global_variables_initializer(), v1.tables_initializer()])
            for sizes in CALLERS:
                steps = rng.randint(1, 4)
                feeds = [list(feed(rng, rows, steps).items()) for rows in sizes]
                own = [{f"{name}:0": value for name, value in each} for each in feeds]
                together = {key: np.concatenate([each[key] for each in own]) for key in own[0]}
                for tensor, nodes in tensors:
                    try:
                        joined = session.run(tensor, together)
                    except tf.errors.OpError:
                        continue
                    try:
                        alone = [session.run(tensor, each) for each in own]
                    except tf.errors.OpError as error:
                        needed = [n for n in nodes if f"{{{{node {n.name}}}}}" in error.message]
                        assert not needed, (seed, tensor, error.message)
                        continue
                    ops = {node.op for node in nodes}
                    assert tuple(map(len, alone)) == sizes, (seed, tensor)
                    assert joined.shape == np.concatenate(alone).shape, (seed, tensor)
                    rounded, stepped = ops & {*ROUNDED.split()}, ops & {*STEPPED.split()}
                    if not (rounded and stepped and len(rounded | stepped) > 1):
                        assert_alike(joined, np.concatenate(alone), f"seed {seed}: {tensor}")
                        tried.update(ops)
    return tried


def assert_alike(joined, alone, where):
    if joined.dtype.kind == "f":
        np.testing.assert_allclose(joined, alone, 1e-3, 1e-4, err_msg=where)
    else:
        np.testing.assert_array_equal(joined, alone, where)


@cache
def tried_rules():
    return sum(map(check, (*range(int(os.environ.get("ROW_SEEDS", 122))), *RARE_RULES)), Counter())


@pytest.mark.timeout(0 if "ROW_SEEDS" in os.environ else 700)
def test_what_is_proven_holds_in_tensorflow():
    assert len(tried_rules()) > 100


@pytest.mark.newest  # Each release of TensorFlow builds slightly other graphs from a seed.
def test_every_rule_is_tried():
    assert sorted(RULES.keys() - tried_rules().keys()) == []
