"""Every private name of Ray that tenserve uses."""

import inspect
import pkgutil
import time
from typing import Any

import ray
from ray import serve
from ray._private import function_manager, node, worker
from ray.actor import _ActorClassMethodMetadata
from ray.experimental import internal_kv
from ray.serve._private import replica
from ray.serve.context import _get_global_client
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from serving.errors import unusable

# Those that the imports above do not check, each with the parameters that it must take.
_NAMES = {
    "ray._private.function_manager:make_function_table_key": (),
    "ray._private.node:Node.start_api_server": (),
    "ray._private.node:Node.start_log_monitor": (),
    "ray._private.node:Node.start_monitor": (),
    "ray._private.worker:global_worker.original_visible_accelerator_ids": (),
    "ray.actor:_ActorClassMethodMetadata._cache": (),
    "ray.experimental.internal_kv:_internal_kv_del": ("del_by_prefix", "namespace"),
    "ray.experimental.internal_kv:_internal_kv_get": ("namespace",),
    "ray.experimental.internal_kv:_internal_kv_put": ("namespace",),
    "ray.serve._private.controller:ServeController.get_pid": (),
    "ray.serve._private.controller:ServeController.list_deployment_ids": (),
    "ray.serve._private.long_poll:LongPollHost.remove_keys": (),
    "ray.serve._private.replica:add_port_to_grpc_server": (),
    "ray.serve:Deployment.options": ("_internal", "version"),
    "ray.serve:delete": ("_blocking",),
    "ray.serve:get_deployment_handle": ("_check_exists", "_record_telemetry"),
}
_KV_NAMESPACE = b"tenserve"
_NEW_REPLICA_SECONDS = 5.0


def check() -> None:
    """Raise if this Ray lacks one of them, which would otherwise show only in some later swap."""
    for name, parameters in _NAMES.items():
        try:
            found = pkgutil.resolve_name(name)
            if parameters:
                inspect.signature(found).bind_partial(**dict.fromkeys(parameters))
        except (ImportError, AttributeError, TypeError) as error:
            text = f"Ray {ray.__version__} does not have {name} as tenserve needs it."
            raise unusable(f"{text} Install the Ray that tenserve requires.") from error


def kv_get(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE)
    return value


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_KV_NAMESPACE)


def kv_delete(key: str, by_prefix: bool = False) -> None:
    internal_kv._internal_kv_del(key, del_by_prefix=by_prefix, namespace=_KV_NAMESPACE)


def keep_replicas(deployment: Any) -> Any:
    """Without a fixed version, deploying again to change the replica count restarts them all."""
    return deployment.options(_internal=True, version="1")


def delete_app(name: str) -> None:
    serve.delete(name, _blocking=False)


def forget_deleted_apps(prefix: str) -> None:
    """Ray keeps each deleted app's actor class and last routes for ever, and a swap deletes one."""
    _get_global_client()._controller.__ray_call__.remote(_forget_in_controller, prefix)


def _forget_in_controller(controller: Any, prefix: str) -> None:
    live = {each.app_name for each in controller.list_deployment_ids()}

    def is_gone(app: str) -> bool:
        return app.startswith(prefix) and app not in live

    routes, classes = controller.long_poll_host, _ActorClassMethodMetadata._cache
    keys = [key for key in routes.snapshot_ids if isinstance(key, tuple)]
    routes.remove_keys([key for key in keys if is_gone(getattr(key[1], "app_name", ""))])
    for descriptor in list(classes):
        # The class is named ServeReplica:APP:DEPLOYMENT.
        if is_gone(descriptor.class_name.partition(":")[2].rpartition(":")[0]):
            del classes[descriptor]
            job, function = worker.global_worker.current_job_id, descriptor.function_id.binary()
            key = function_manager.make_function_table_key(b"ActorClass", job, function)
            internal_kv._internal_kv_del(key, namespace=b"fun")


def init_without_helpers(**options: Any) -> None:
    """`ray.init`, less three processes that one node does not need.

    One is the dashboard, which asks cloud metadata addresses who it runs on even when it is off.
    """
    for helper in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(node.Node, helper, lambda *_, **__: None)
    ray.init(**options)


def controller_pid() -> int:
    return int(ray.get(_get_global_client()._controller.get_pid.remote()))


def bind_handles_to_loopback() -> None:
    """Each Serve replica opens a gRPC port on all interfaces, just after its constructor."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def node_gpus() -> list[str]:
    """The GPUs that this node's Ray was given, as CUDA names them."""
    given = worker.global_worker.original_visible_accelerator_ids.get("GPU")
    here = ray.get_runtime_context().get_node_id()
    count = int(next(n["Resources"].get("GPU", 0) for n in ray.nodes() if n["NodeID"] == here))
    return list(map(str, given or range(count)))[:count]


class NamedReplicaRouter(RequestRouter):  # type: ignore[misc]
    """Sends a handle call to the replica named in its session id, or to any if that is gone.

    The gateway knows each replica's load from both lanes, and must know who has each message.
    """

    _ever_listed: frozenset[str] = frozenset()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._ever_listed |= {each.replica_id.unique_id for each in replicas}
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if not pending_request:
            return [candidate_replicas]
        name = pending_request.metadata.session_id
        pending_request.routing_context.should_backoff = True
        named = [each for each in candidate_replicas if each.replica_id.unique_id == name]
        # The gateway may know of a new replica before Serve does, while Serve lists dead ones.
        is_new = name and name not in self._ever_listed
        if named or (is_new and time.time() - pending_request.created_at < _NEW_REPLICA_SECONDS):
            return [named]
        return [candidate_replicas]


def unchecked_handle(deployment: str, app: str) -> Any:
    return serve.get_deployment_handle(
        deployment, app, _check_exists=False, _record_telemetry=False
    )


def run_apps(targets: list[Any]) -> None:
    serve.run_many(
        targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
