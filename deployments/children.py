"""Makes Serve run the watcher's child apps: one for each host, and one for each gateway."""

import time
from typing import Any

import ray
from ray import serve

from deployments import ray_private, worker
from deployments.gateway import Gateway
from deployments.housekeeping import Housekeeping
from deployments.replica import Replica
from serving.core.reports import pack
from serving.lifecycle.fleet import Cluster
from serving.watcher.apps import GatewayApp, HostApp, Wanted, gateway_prefix

_CRASH = "Its process died while loading: a crash in native code, or too little memory."


def _deployment(kind: type, actor: dict[str, Any], **options: Any) -> Any:
    """A child that names no runtime_env gets the watcher's."""
    actor = {"num_cpus": 0} | {key: value for key, value in actor.items() if value}
    options = worker.OPTIONS | options | {"name": kind.__name__, "ray_actor_options": actor}
    return ray_private.keep_replicas(serve.deployment(kind, **options))


def _host(watcher_app: str, app: HostApp) -> Any:
    asked = app.resources
    return _deployment(
        Replica,
        {
            "num_cpus": asked.cpus,
            "num_gpus": asked.gpus,
            "memory": asked.memory,
            "accelerator_type": asked.accelerator_type,
        },
        num_replicas=app.replicas,
        max_replicas_per_node=app.most_per_node,
        # A second try leaves out an optimization that crashed. The controller makes any others.
        max_constructor_retry_count=2,
        # A frozen replica is routed around by its lease. Killing one loses its state.
        health_check_timeout_s=600 if app.stateful else 10,
        graceful_shutdown_timeout_s=25,
        request_router_config={"request_router_class": ray_private.NamedReplicaRouter},
    ).bind(watcher_app, pack(app.assignment))


def _gateway(watcher_app: str, name: str, app: GatewayApp) -> Any:
    return _deployment(
        Gateway,
        {"label_selector": {"ray.io/node-id": app.node}},
        graceful_shutdown_timeout_s=app.listener.shutdown_timeout_seconds + 5,
    ).bind(watcher_app, name, pack(app.listener), app.on_head)


class Children:
    """The watcher's Backend. Its methods block, on Serve's controller."""

    def __init__(self, app: str) -> None:
        self._app, self.prefix = app, f"{app}.tenserve"
        self.head: str = ray.get_runtime_context().get_node_id()
        self._deployed: dict[str, int] = {}  # Replica counts.
        self._seen: set[str] = set()
        self._given_up: set[str] = set()  # Gateways that are deleted, to be deployed again.
        self._unbuilt: dict[str, str] = {}
        self.step_aside = Housekeeping().step_aside

    def deploy(self, wanted: Wanted) -> None:
        wanted = {name: app for name, app in wanted.items() if name not in self._given_up}
        targets, counts, unbuilt = [], {}, {}
        for name, app in wanted.items():
            if app and app.replicas != self._deployed.get(name):
                try:
                    built = (
                        _host(self._app, app)
                        if isinstance(app, HostApp)
                        else _gateway(self._app, name, app)
                    )
                except ValueError as error:  # Ray refuses its resources. The others must go on.
                    unbuilt[name] = str(error)
                else:
                    targets.append(
                        serve.RunTarget(built, name, None, worker.OPTIONS["logging_config"])
                    )
                    counts[name] = app.replicas
        if targets:
            ray_private.run_apps(targets)
        self._deployed, self._unbuilt = self._deployed | counts, unbuilt
        for name in self._deployed.keys() - wanted.keys():
            ray_private.delete_app(name)
            del self._deployed[name]

    def remove_all(self) -> None:
        """Gateways first, so that the calls they accepted still find their replicas."""
        hosts: Wanted = {name: None for name in self.observe().apps if not self._is_gateway(name)}
        self.deploy(hosts)
        while self.observe().apps - hosts.keys():
            time.sleep(0.2)
        self.deploy({})
        ray_private.kv_delete(self._app)

    def _is_gateway(self, name: str) -> bool:
        return name.startswith(gateway_prefix(self.prefix))

    def observe(self) -> Cluster:
        apps = {
            name: app
            for name, app in serve.status().applications.items()
            if name.startswith(f"{self.prefix}-")
        }
        # An app that this watcher did not deploy is a forerunner's: deployed again, or deleted.
        self._deployed = {
            n: self._deployed.get(n, -1) for n, app in apps.items() if app.status != "DELETING"
        }
        if self._seen != apps.keys():
            ray_private.forget_deleted_apps(f"{self.prefix}-")
        crashed = {
            name: _reason(app) for name, app in apps.items() if app.status == "DEPLOY_FAILED"
        }
        self._seen = set(apps)
        self._given_up = (self._given_up & apps.keys()) | set(filter(self._is_gateway, crashed))
        nodes = ray.nodes()
        gpus = sorted(int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"])
        dead = frozenset(node["NodeID"] for node in nodes if not node["Alive"])
        memory = sum(int(node["Resources"].get("memory", 0)) for node in nodes if node["Alive"])
        return Cluster(frozenset(apps), crashed | self._unbuilt, tuple(gpus), dead, memory)

    def save_snapshot(self, snapshot: bytes) -> None:
        ray_private.kv_put(self._app, snapshot)

    def load_snapshot(self) -> bytes | None:
        return ray_private.kv_get(self._app)

    def purge_store(self) -> None:
        """Delete what is under the app's name beside its snapshot, since that may hold secrets."""
        ray_private.kv_delete(f"{self._app}/", by_prefix=True)


def _reason(app: Any) -> str:
    text = " ".join([app.message, *(each.message for each in app.deployments.values())]).strip()
    return (
        _CRASH if "ActorDiedError" in text or "actor died" in text else text.splitlines()[-1][:1000]
    )
