"""One model's row of the routing table."""

import msgspec

from serving.config.settings import Settings
from serving.errors import Code
from serving.lifecycle import policy, rollout
from serving.lifecycle.fleet import Fleet
from serving.lifecycle.record import SHADOW
from serving.lifecycle.state import Info, Instance, Model, Phase
from serving.lifecycle.table import Experiment, ModelRoutes, Route
from serving.protocol.messages import Batching
from serving.protocol.status import VersionStatus


def model_routes(model: Model, fleet: Fleet, settings: Settings) -> ModelRoutes:
    config = model.config

    def route(instance: Instance) -> Route:
        assert instance.info
        batching = _batching(model, instance.info, settings)
        return Route(
            instance=instance.id,
            version=instance.spec.version,
            host=instance.host,
            replicas=fleet.holders(instance),
            signature_defs=instance.info.signature_defs,
            batching=batching
            and msgspec.structs.replace(batching, excluded=tuple(instance.mixing)),
            max_concurrency=config.max_concurrency,
        )

    versions = {version: route(instance) for version, instance in model.serving.items()}
    experiment, trial = None, model.record and model.record.trial
    if (
        config.rollout
        and trial
        and model.candidate
        and model.candidate.spec.version == trial.version
    ):
        rate = config.rollout.shadow_rate if trial.stage == SHADOW else 0.0
        share = rollout.share(trial.stage, config.rollout)
        experiment = Experiment(route(model.candidate), trial.stage, rate, share)
    elif config.shadow and config.shadow.version in versions:
        experiment = Experiment(versions[config.shadow.version], SHADOW, config.shadow.rate)
    return ModelRoutes(
        versions=versions,
        default=model.default,
        labels=model.labels,
        shares=shares(model),
        statuses=statuses(model),
        experiment=experiment,
        remember_calls=config.rollout is not None,
        logging=config.logging_config,
    )


def _batching(model: Model, info: Info, settings: Settings) -> Batching | None:
    if model.config.batching is not None:
        return model.config.batching.settings() if model.config.batching else None
    if not settings.config.enable_batching:
        return None
    common = settings.batching.settings()
    if not settings.config.enable_per_model_batching_parameters:
        return common
    if info.batching is None:
        return None
    return msgspec.structs.replace(
        info.batching.settings(), threads=common.threads, pool_name=common.pool_name
    )


def shares(model: Model) -> dict[int, float]:
    """A share whose version is not ready goes to the ready version with the largest share."""
    asked = policy.traffic(model, model.labels)
    ready = {version: share for version, share in asked.items() if version in model.serving}
    if not ready:
        return {}
    largest = max(ready, key=lambda version: (ready[version], version))
    ready[largest] += sum(share for version, share in asked.items() if version not in ready)
    return {version: share for version, share in ready.items() if share}


def statuses(model: Model) -> tuple[VersionStatus, ...]:
    found = {version: VersionStatus(version, "END") for version in model.ended}
    for instance in model.in_phase(Phase.DRAINING, Phase.STOPPING):
        if instance.spec.version in found:
            found[instance.spec.version] = VersionStatus(instance.spec.version, "UNLOADING")
    busy = {each.spec.version for each in model.in_phase(Phase.LOADING, Phase.LOADED, Phase.READY)}
    for version in model.aspired:
        files, failure = model.listing.found.get(version), model.failure(version)
        if failure:
            state = "END" if failure.retry_at is None else "LOADING"
            found[version] = VersionStatus(version, state, failure.code, failure.message)
        elif files and files.problem:
            found[version] = VersionStatus(
                version, "START", Code.FAILED_PRECONDITION, files.problem
            )
        elif files and files.unsettled and version not in busy:
            found[version] = VersionStatus(version, "START", Code.UNAVAILABLE, files.unsettled)
        else:
            found[version] = VersionStatus(version, "LOADING" if version in busy else "START")
    found |= {version: VersionStatus(version, "AVAILABLE") for version in model.serving}
    return tuple(sorted(found.values(), reverse=True))
