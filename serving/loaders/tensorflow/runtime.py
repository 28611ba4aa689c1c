"""Imports TensorFlow, and holds every private name of it that tenserve uses.

Serving needs only TensorFlow's C API. Its Python API, which `import tensorflow` runs, takes five
times as long to import and three times the private memory.
"""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from serving.core.calls import OpTime
from serving.errors import Code, ServingError
from serving.loaders.tensorflow.subnormals import CAN_FLUSH, FLUSHING, USUAL, set_mode
from serving.protocol.bare_tensorflow import bare_tensorflow

# Below this level, a failing op logs the data that it failed on.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def python_api() -> Any:
    import tensorflow

    return tensorflow


_plugin_folders = [Path(folder, "tensorflow-plugins") for folder in sys.path]
if os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH") or any(map(os.path.isdir, _plugin_folders)):
    python_api()  # It loads the device plug-ins.

with bare_tensorflow():
    from tensorflow.core.framework import kernel_def_pb2
    from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
    from tensorflow.lite.python.interpreter import Interpreter
    from tensorflow.python import _pywrap_tfe  # noqa: F401  It sets up NumPy's C API, in 2.19.
    from tensorflow.python.client import device_lib
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.framework import c_api_util, errors_impl, op_def_registry
    from tensorflow.python.grappler import tf_optimizer
    from tensorflow.python.util import _pywrap_util_port

__all__ = ["Interpreter"]
OpError = errors_impl.OpError
ERRORS = OpError, UnicodeDecodeError  # The second is for an error whose text is not UTF-8.


_MAX_TRACED_OPS = 100_000
Compiled = Callable[[Sequence[Any]], list[Any]]
op_def = op_def_registry.get
uses_onednn = _pywrap_util_port.IsMklEnabled
_framework = ctypes.PyDLL(str(Path(c_api.__file__).parents[2] / "libtensorflow_framework.so.2"))
# SetPerThreadMaxParallelism: the threads that each op which the calling thread runs may use.
limit_op_threads = getattr(_framework, "_ZN10tensorflow26SetPerThreadMaxParallelismEi", int)


@cache
def kernel_devices(op: str) -> set[str]:
    """The types of device that have a kernel for an op."""
    buffer = c_api.TF_GetRegisteredKernelsForOp(op)
    kernels = kernel_def_pb2.KernelList.FromString(c_api.TF_GetBuffer(buffer)).kernel
    found = {kernel.device_type for kernel in kernels}
    return found | {"CPU", "GPU"} if "DEFAULT" in found else found


def has_op(name: str) -> bool:
    if op_def_registry.get(name) is None:
        python_api()  # It brings a few more.
    return op_def_registry.get(name) is not None


def translate(error: Any) -> ServingError:
    """An op's own code and message, without the Python stack that built the graph."""
    if isinstance(error, UnicodeDecodeError):  # Its code is lost. Such bytes are a caller's data.
        code, text = Code.INVALID_ARGUMENT, error.object.decode(errors="backslashreplace")
    else:
        code, text = Code(error.error_code), error.message
    return ServingError(code, text.partition("Original stack trace")[0].strip() or code.name)


class Session:
    """A graph and its session. No Python object is built for the graph's nodes."""

    def __init__(self, config: bytes) -> None:
        settings = config_pb2.ConfigProto.FromString(config)
        if settings.intra_op_parallelism_threads == 2:
            # Or every session would use the pool of the first, and none could have one thread.
            os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        self._graph, self._settings = c_api.PyGraph(), settings
        self._operations: dict[str, Any] = {}
        self._prefixes = count()
        options = c_api.TF_NewSessionOptions(config=settings)
        try:
            self._session = c_api.TF_NewSession(self._graph, options)
        finally:
            c_api.TF_DeleteSessionOptions(options)
        _when_freed(self, c_api.TF_DeleteSession, self._session)

    def new_prefix(self) -> str:
        """For a graph to be added."""
        return f"tenserve_{next(self._prefixes)}"

    def extend(self, graph_def: bytes, prefix: str = "") -> None:
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        c_api.TF_ImportGraphDefOptionsSetPrefix(scoped.options, prefix)
        c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(scoped.options, False)
        with c_api_util.tf_buffer(graph_def) as buffer:
            results = c_api.TF_GraphImportGraphDefWithResults(self._graph, buffer, scoped.options)
        c_api.TF_DeleteImportGraphDefResults(results)
        c_api.ExtendSession(self._session)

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
        options.run_options.inter_op_thread_pool = -1 if inline and CAN_FLUSH else 0
        run, session = c_api.TF_SessionRunCallable, self._session
        with c_api_util.tf_buffer(options.SerializeToString()) as buffer:
            handle = c_api.TF_SessionMakeCallable(session, buffer)

        def call(values: Sequence[Any]) -> list[Any]:
            set_mode(FLUSHING)
            try:
                return run(session, handle, values, None)  # type: ignore[no-any-return]
            finally:
                set_mode(USUAL)

        _when_freed(call, self._release, handle)  # Which also keeps the session alive.
        return call

    def compile(
        self,
        feeds: list[str],
        fetches: list[str],
        prefix: str = "",
        *,
        targets: Iterable[str] = (),
        inline: bool = True,
    ) -> Compiled:
        """Like `callable`, for any fetches, in the graph that was added under `prefix`."""
        start = f"{prefix}/" if prefix else ""
        make = partial(self.callable, targets=[start + each for each in targets], inline=inline)
        return for_any_fetches(make, feeds, fetches, start, always=bool(targets))

    def timed(
        self,
        feeds: Sequence[str],
        fetches: Sequence[str],
        *,
        seconds: float,
        pool: int,
        trace: list[OpTime] | None = None,
    ) -> Callable[[Sequence[Any]], list[Any]]:
        """Like `callable`, but cancelled after `seconds`. That takes another thread to run it.

        Each op's time is added to `trace`.
        """
        limit = max(round(seconds * 1e3), 1)
        options = config_pb2.RunOptions(timeout_in_ms=limit, inter_op_thread_pool=pool)
        options.trace_level = options.NO_TRACE if trace is None else options.SOFTWARE_TRACE

        def call(values: Sequence[Any]) -> list[Any]:
            fed = dict(zip(map(self._output, feeds), values, strict=True))
            wanted = list(map(self._output, fetches))
            with (
                c_api_util.tf_buffer(options.SerializeToString()) as buffer,
                c_api_util.tf_buffer() as facts,
            ):
                results: list[Any] = c_api.TF_SessionRun_wrapper(
                    self._session, buffer, fed, wanted, [], facts
                )
                if trace is not None:
                    trace.extend(_op_times(c_api.TF_GetBuffer(facts)))
            return results

        return call

    def _output(self, tensor: str) -> Any:
        name, _, index = tensor.partition(":")
        if name not in self._operations:
            named = (
                op for op in self._graph.new_operations() if c_api.TF_OperationName(op) == name
            )
            if (found := next(named, None)) is None:
                raise ServingError(Code.NOT_FOUND, f"The graph has no tensor {tensor}.")
            self._operations[name] = found
        return c_api_util.tf_output(self._operations[name], int(index or 0))

    def device_types(self) -> set[str]:
        return {device.device_type for device in device_lib.list_local_devices(self._settings)}

    def _release(self, handle: int) -> None:
        c_api.TF_SessionReleaseCallable(self._session, handle)


def _op_times(run_metadata: bytes) -> list[OpTime]:
    devices = config_pb2.RunMetadata.FromString(run_metadata).step_stats.dev_stats
    ops = [each for device in devices for each in device.node_stats][:_MAX_TRACED_OPS]
    start = min((each.all_start_micros for each in ops), default=0)
    return [
        OpTime(
            name=each.node_name,
            kind=each.timeline_label.partition(" = ")[2].partition("(")[0] or each.node_name,
            start_micros=each.all_start_micros - start,
            micros=each.all_end_rel_micros,
            thread=each.thread_id,
        )
        for each in ops
    ]


def for_any_fetches(
    make: Callable[[list[str], list[str]], Compiled],
    feeds: list[str],
    fetches: list[str],
    start: str = "",
    always: bool = False,
) -> Compiled:
    """A session may not fetch a tensor twice, or one that it is fed."""
    computed = [name for name in dict.fromkeys(fetches) if name not in feeds]
    names = [start + name for name in feeds], [start + name for name in computed]
    call = make(*names) if computed or always else lambda _: []
    if computed == fetches:
        return call
    places = [(computed + feeds).index(name) for name in fetches]

    def rearranged(values: Sequence[Any]) -> list[Any]:
        known = [*call(values), *values]
        return [known[place] for place in places]

    return rearranged


def _when_freed(owner: object, release: Callable[[Any], None], handle: Any) -> None:
    # Not at exit, when another thread may still be running the model.
    weakref.finalize(owner, release, handle).atexit = False


def inline_functions(graph_def: bytes, keep: Iterable[str]) -> bytes:
    """The part of the graph that computes the nodes `keep`, with function calls written out."""
    meta = meta_graph_pb2.MetaGraphDef()
    meta.graph_def.ParseFromString(graph_def)
    meta.collection_def["train_op"].node_list.value.extend(keep)
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    config.graph_options.rewrite_options.optimizers.append("function")
    return bytes(tf_optimizer.OptimizeGraph(config, meta).SerializeToString())
