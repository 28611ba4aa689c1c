"""Each shard of a table version is a model of its own, which only that version can call."""

from dataclasses import replace

from serving.config.models import ModelConfig
from serving.core.specs import Listing, Spec
from serving.lifecycle.state import Desired, ShardOf

_INHERITED = {"model_platform", "replicas", "resources", "batching", "max_concurrency"}
_MEMORY_MARGIN = 1.5


def desired(whole: Desired, spec: Spec) -> list[Desired]:
    """The shards of one version."""
    settings = whole.config.model_dump(include=_INHERITED, exclude_unset=True)
    # So that Ray puts each on a node that has room.
    memory = round(spec.size * _MEMORY_MARGIN / spec.options.shards) + 1
    settings["resources"] = {"memory": memory} | settings.get("resources", {})
    settings |= {
        "base_path": spec.base_path,
        "model_version_policy": {"specific": {"versions": [spec.version]}},
        "isolation": "dedicated",
        "load_on_demand": False,
    }
    return [
        Desired(
            config=ModelConfig.read(settings | {"name": use.name}),
            options=replace(spec.options, shard=number),
            server=whole.server,
            shard_of=ShardOf(
                spec.model, spec.version, spec.fingerprint, number, spec.options.shards
            ),
        )
        for number, use in enumerate(spec.traits.uses)
    ]


def listing(shard: Desired, last: Listing, base_path: str, of_whole: Listing) -> Listing:
    """A shard never loads other files than those that its version was made for."""
    assert shard.shard_of
    version = shard.shard_of.version
    found = of_whole.found.get(version)
    if found and (base_path, found.fingerprint) == (
        shard.config.base_path,
        shard.shard_of.fingerprint,
    ):
        return replace(of_whole, folders={version: found.folder}, found={version: found})
    return replace(last, problem="The files of its version have gone.")
