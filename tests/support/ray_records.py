"""python -m tests.support.ray_records ADDRESS: how much a Ray remembers, as JSON."""

import json
import sys

import ray
from ray import serve
from ray._private import state
from ray.experimental.internal_kv import _internal_kv_list
from ray.serve.context import _get_global_client

ray.init(address=sys.argv[1], log_to_driver=False)


def in_controller(controller):
    from ray.actor import _ActorClassMethodMetadata

    return len(controller.long_poll_host.snapshot_ids) + len(_ActorClassMethodMetadata._cache)


counts = {
    "apps": len(serve.status().applications),
    "actors": len(state.actors()),
    "workers": len(state.state._connect_and_get_accessor().get_worker_table()),
    "classes": len(_internal_kv_list(b"ActorClass", namespace=b"fun")),
    "controller": ray.get(_get_global_client()._controller.__ray_call__.remote(in_controller)),
}
print(json.dumps(counts))
