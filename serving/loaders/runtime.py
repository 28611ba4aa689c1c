"""Imports TensorFlow, and holds every private name of it that tenserve uses."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from serving.errors import Code, ServingError

# TensorFlow imports Keras if it can. Serving needs none of it, and it is slow to import.
_hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
try:
    import tensorflow as tf
finally:
    if _hidden:
        del sys.modules["keras"]

from tensorflow.core.protobuf import config_pb2, meta_graph_pb2  # noqa: E402
from tensorflow.python.client import pywrap_tf_session as c_api  # noqa: E402
from tensorflow.python.framework import c_api_util, op_def_registry  # noqa: E402
from tensorflow.python.grappler import tf_optimizer  # noqa: E402

__all__ = ["Session", "inline_functions", "tf", "translate"]
OpError = tf.errors.OpError


def has_op(name: str) -> bool:
    return op_def_registry.get(name) is not None


def translate(error: Any) -> ServingError:
    """An op's own code and message, without the Python stack that built the graph."""
    message = error.message.partition("Original stack trace")[0].strip()
    return ServingError(Code(error.error_code), message or type(error).__name__)


class Session:
    """A graph and its session. No Python object is built for the graph's nodes."""

    def __init__(self, config: bytes) -> None:
        settings = config_pb2.ConfigProto.FromString(config)
        if settings.intra_op_parallelism_threads == 2:
            # Or every session would use the pool of the first, and none could have one thread.
            os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        self._graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=self._graph, config=settings)

    def extend(self, graph_def: bytes, prefix: str = "") -> None:
        options = c_api_util.ScopedTFImportGraphDefOptions()
        c_api.TF_ImportGraphDefOptionsSetPrefix(options.options, prefix)
        c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(options.options, False)
        with c_api_util.tf_buffer(graph_def) as buffer, self._graph._c_graph.get() as graph:
            results = c_api.TF_GraphImportGraphDefWithResults(graph, buffer, options.options)
        c_api.TF_DeleteImportGraphDefResults(results)

    def callable(
        self,
        feeds: Iterable[str],
        fetches: Iterable[str],
        targets: Iterable[str] = (),
        *,
        inline: bool = True,
    ) -> Callable[[Sequence[Any]], list[Any]]:
        """`inline` runs the ops on the caller's thread, which saves two thread hand-offs."""
        options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
        options.run_options.inter_op_thread_pool = -1 if inline else 0
        made = self._session._make_callable_from_options(options)
        run, session = c_api.TF_SessionRunCallable, self._session._session
        return lambda values: run(session, made._handle, values, None)


def inline_functions(graph_def: bytes, keep: Iterable[str]) -> bytes:
    """The part of the graph that computes the nodes `keep`, with function calls written out."""
    meta = meta_graph_pb2.MetaGraphDef()
    meta.graph_def.ParseFromString(graph_def)
    meta.collection_def["train_op"].node_list.value.extend(keep)
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    config.graph_options.rewrite_options.optimizers.append("function")
    return bytes(tf_optimizer.OptimizeGraph(config, meta).SerializeToString())
