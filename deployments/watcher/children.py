"""Makes Serve run the watcher's child apps: one for each host, and one for each gateway."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from deployments import ray_private, worker
from deployments.gateway.deployment import Gateway
from deployments.replica.deployment import Replica
from serving.config.settings import Listener, Settings
from serving.engine.loading import Staging
from serving.lifecycle.state import Cluster, Host

_CRASH = "Its process died while loading: a crash in native code, or too little memory."


@dataclass(frozen=True)
class Child:
    replicas: int
    build: Callable[[], Any]


AS_IT_IS = Child(0, object)  # Neither deployed nor deleted.


def _actor_options(**options: Any) -> dict[str, Any]:
    """A child that names no runtime_env gets the watcher's."""
    return {"num_cpus": 0} | {key: value for key, value in options.items() if value}


def host_child(app: str, host: Host, settings: Settings) -> Child:
    config, asked = settings.config, host.resources
    copy = replace(host, specs={} if host.shared else dict(host.specs), replicas={})

    def build() -> Any:
        cache = Path(config.cache_dir) / "tenserve" if config.cache_dir else None
        staging = Staging(cache, config.cache_bytes, config.enable_per_model_batching_parameters)
        options = worker.OPTIONS | {
            "name": worker.REPLICA,
            "num_replicas": copy.count,
            "max_replicas_per_node": copy.most_per_node,
            # A second try leaves out an optimization that crashed. The manager makes any others.
            "max_constructor_retry_count": 2,
            # A frozen replica is routed around by its lease. Killing one loses its state.
            "health_check_timeout_s": 600 if host.stateful else 10,
            "graceful_shutdown_timeout_s": 25,
            "request_router_config": {"request_router_class": ray_private.NamedReplicaRouter},
            "ray_actor_options": _actor_options(
                num_cpus=asked.cpus,
                num_gpus=asked.gpus,
                memory=asked.memory,
                accelerator_type=asked.accelerator_type,
            ),
        }
        return ray_private.keep_replicas(serve.deployment(Replica, **options)).bind(
            app, copy, staging
        )

    return Child(host.count, build)


def gateway_name(prefix: str, listener: Listener, node: str) -> str:
    return f"{prefix}-.gateway-{node[:8]}-{hashlib.sha256(repr(listener).encode()).hexdigest()[:8]}"


def gateway_child(app: str, name: str, listener: Listener, node: str, on_head: bool) -> Child:
    def build() -> Any:
        options = worker.OPTIONS | {
            "name": worker.GATEWAY,
            "graceful_shutdown_timeout_s": listener.config.shutdown_timeout_seconds + 5,
            "ray_actor_options": _actor_options(label_selector={"ray.io/node-id": node}),
        }
        return ray_private.keep_replicas(serve.deployment(Gateway, **options)).bind(
            app, name, listener, on_head
        )

    return Child(1, build)


class Children:
    """Its methods block, on Serve's controller."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self._prefix = prefix, f"{prefix}-"
        self._deployed: dict[str, int] = {}
        self._seen: set[str] = set()
        self._given_up: set[str] = set()
        self._unbuilt: dict[str, str] = {}

    def deploy(self, wanted: dict[str, Child]) -> None:
        wanted = {name: child for name, child in wanted.items() if name not in self._given_up}
        changed = {
            name: child
            for name, child in wanted.items()
            if child.replicas not in (0, self._deployed.get(name))
        }
        self._unbuilt, targets, logs = {}, [], worker.OPTIONS["logging_config"]
        for name, child in changed.items():
            try:
                targets.append(serve.RunTarget(child.build(), name, None, logs))
            except ValueError as error:  # Ray refuses its resources. The others must go on.
                self._unbuilt[name] = str(error)
        if targets:
            ray_private.run_apps(targets)
            self._deployed |= {each.name: changed[each.name].replicas for each in targets}
        for name in self._deployed.keys() - wanted.keys():
            ray_private.delete_app(name)
            del self._deployed[name]

    def is_gateway(self, name: str) -> bool:
        return name.startswith(f"{self._prefix}.gateway-")

    def start_afresh(self, name: str) -> None:
        """Serve gives up on an app that fails to start, so it is deleted and deployed again."""
        self._given_up.add(name)

    def remove_all(self) -> None:
        """Gateways first, so that the calls they accepted still find their replicas."""
        hosts = {name: AS_IT_IS for name in self.observe().apps if not self.is_gateway(name)}
        self.deploy(hosts)
        while self.observe().apps - hosts.keys():
            time.sleep(0.2)
        self.deploy({})

    def observe(self) -> Cluster:
        apps = {
            name: app
            for name, app in serve.status().applications.items()
            if name.startswith(self._prefix)
        }
        # An app that this watcher did not deploy is a forerunner's: deployed again, or deleted.
        self._deployed = {
            n: self._deployed.get(n, -1) for n, app in apps.items() if app.status != "DELETING"
        }
        if self._seen != apps.keys():
            ray_private.forget_deleted_apps(self._prefix)
        self._seen, self._given_up = set(apps), self._given_up & apps.keys()
        crashed = {
            name: _reason(app) for name, app in apps.items() if app.status == "DEPLOY_FAILED"
        }
        nodes = ray.nodes()
        gpus = sorted(int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"])
        dead = frozenset(node["NodeID"] for node in nodes if not node["Alive"])
        return Cluster(set(apps), crashed | self._unbuilt, tuple(gpus), dead)


def _reason(app: Any) -> str:
    text = " ".join([app.message, *(each.message for each in app.deployments.values())]).strip()
    return (
        _CRASH if "ActorDiedError" in text or "actor died" in text else text.splitlines()[-1][:1000]
    )
