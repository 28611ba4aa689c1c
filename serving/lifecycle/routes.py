"""One model's row of the routing table."""

import msgspec

from serving.config.settings import Settings
from serving.core.calls import Batching
from serving.core.routes import Experiment, ModelRoutes, RequestLogging, Route, VersionStatus
from serving.core.specs import Info
from serving.errors import Code
from serving.lifecycle.state import Instance, Model, Phase


def model_routes(model: Model, settings: Settings) -> ModelRoutes:
    config, status, experiment, logging = model.config, model.status, None, None
    if trying := status.trying:
        experiment = Experiment(
            route=_route(model, status.instances[trying.instance], settings),
            stage=trying.stage,
            mirror_rate=trying.mirror_rate,
            share=trying.share,
            threshold=config.rollout.score_threshold if config.rollout else 0.5,
        )
    if asked := config.logging_config:
        prefix = asked.log_collector_config.filename_prefix
        logging = RequestLogging(prefix, asked.sampling_config.sampling_rate)
    return ModelRoutes(
        versions={
            version: _route(model, each, settings) for version, each in model.serving.items()
        },
        default=status.default,
        labels=status.labels,
        shares=status.shares,
        statuses=statuses(model),
        experiment=experiment,
        remember_calls=config.rollout is not None,
        logging=logging,
        awake=not model.desired.removed,
        platform=config.model_platform,
        internal=model.desired.shard_of is not None,
    )


def _route(model: Model, instance: Instance, settings: Settings) -> Route:
    assert instance.info
    running, batching = model.running(instance), _batching(model, instance.info, settings)
    excluded = tuple(sorted(instance.mixing))
    unasked = model.config.batching is None and settings.config.enable_batching is None
    return Route(
        instance=instance.id,
        version=instance.spec.version,
        host=running.host,
        replicas=running.holders,
        signature_defs=instance.info.signature_defs,
        batching=batching and msgspec.structs.replace(batching, excluded=excluded),
        max_concurrency=model.config.max_concurrency,
        automatic=instance.info.joins and unasked,
        on_gpu=instance.info.device == "GPU",
    )


def _batching(model: Model, info: Info, settings: Settings) -> Batching | None:
    if model.config.batching is not None:
        return model.config.batching.settings() if model.config.batching else None
    if not settings.config.enable_batching:
        return None
    common = settings.batching.settings()
    if not settings.config.enable_per_model_batching_parameters:
        return common
    own = info.batching
    return own and msgspec.structs.replace(own, threads=common.threads, pool_name=common.pool_name)


def statuses(model: Model) -> tuple[VersionStatus, ...]:
    found = {version: VersionStatus(version, "END") for version in model.status.ended}
    for instance in model.in_phase(Phase.DRAINING, Phase.STOPPING):
        if instance.spec.version in found:
            found[instance.spec.version] = VersionStatus(instance.spec.version, "UNLOADING")
    busy = {each.spec.version for each in model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)}
    for version in model.status.aspired:
        files, failure = model.listing.found.get(version), model.failure(version)
        if failure:
            state, error = "END" if failure.spent else "LOADING", failure.error
            found[version] = VersionStatus(version, state, error.code, error.message)
        elif files and files.problem:
            found[version] = VersionStatus(
                version, "START", Code.FAILED_PRECONDITION, files.problem
            )
        elif version not in busy and (wait := model.part_wait(version)):
            code = Code.FAILED_PRECONDITION if wait.lasting else Code.UNAVAILABLE
            found[version] = VersionStatus(version, "START", code, wait.why)
        elif files and files.unsettled and version not in busy:
            found[version] = VersionStatus(version, "START", Code.UNAVAILABLE, files.unsettled)
        else:
            found[version] = VersionStatus(version, "LOADING" if version in busy else "START")
    found |= {version: VersionStatus(version, "AVAILABLE") for version in model.serving}
    return tuple(found[version] for version in sorted(found, reverse=True))
