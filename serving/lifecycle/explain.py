"""Says why a version is wanted, and why anything is not serving."""

from collections.abc import Iterator
from dataclasses import asdict

from serving.core.specs import Listing
from serving.lifecycle import capacity, policy
from serving.lifecycle.state import Model, Phase

GPU_UNUSABLE = (
    "TensorFlow cannot use it, most often because CUDA's libraries are missing. "
    "Run: pip install 'tenserve[gpu]'"
)


def warnings(model: Model, now: float) -> Iterator[str]:
    """Each is logged once, so its text holds no figure that keeps changing."""
    listing, specific = model.listing, model.config.model_version_policy.specific
    if listing.problem and not model.desired.shard_of:
        yield listing.problem + (" What is loaded keeps serving." if model.serving else "")
    for version in model.status.aspired:
        if (found := listing.found.get(version)) and found.problem:
            growing = found.problem.endswith(" bytes.")
            text = (
                found.problem.partition(" has ")[0] + " is cut short." if growing else found.problem
            )
            state = (
                "has damaged files, and serves from memory"
                if version in model.serving
                else "is not loaded"
            )
            yield f"version {version} {state}: {text}"
        elif version not in model.serving and (wait := model.part_wait(version)) and wait.lasting:
            yield f"version {version} is not loaded: {wait.why}"
    targets = policy.label_targets(model)
    named = {
        *targets.values(),
        *policy.traffic(model, targets),
        *(specific.versions if specific else ()),
    }
    for version in sorted(named - listing.folders.keys()) if listing.folders else ():
        yield f"version {version} is named in the config, but is not in the base path."
    for label, target in targets.items():
        if (present := model.status.labels.get(label, target)) != target:
            yield f"label {label} stays on version {present} until {target} is ready."
    for version, instance in model.serving.items():
        if instance.on_cpu and model.running(instance).spread_gpus:
            yield f"version {version} runs on the CPU, although its node has a GPU. {GPU_UNUSABLE}"
        if model.running(instance).stuck.runs:
            yield f"version {version} has runs that go on long after their callers have left."
        if model.running(instance).outdated and instance.stateful:
            yield f"version {version} holds state, so it stays on the release that loaded it."
        for name, each in instance.info.signatures.items() if instance.info else ():
            if each.problem:
                yield f"the signature {name} of version {version} can never run. {each.problem}"
    for instance in model.in_phase(Phase.LOADING, Phase.READY):
        if capacity.is_starved(model, instance, now):
            asked = asdict(model.running(instance).reservation)
            needs = ", ".join(f"{name}: {amount}" for name, amount in asked.items() if amount)
            yield f"version {instance.spec.version} waits for a node with room for {needs}."


def reasons(model: Model, version: int) -> list[str]:
    """Why a version is wanted."""
    labels = policy.label_targets(model)
    found = [
        f"label {name}"
        for name, target in (labels | model.status.labels).items()
        if target == version
    ]
    found += [
        f"label {name}"
        for name in labels
        if labels[name] == version != model.status.labels.get(name, version)
    ]
    if version in policy.traffic(model, labels):
        found.append("traffic")
    if model.config.shadow and model.config.shadow.version == version:
        found.append("shadow")
    if model.candidate and model.candidate.spec.version == version:
        found.append("candidate")
    if user := model.observed.parts.kept.get(version):
        found.append(f"used by {user}")
    return found


def returned_versions(model: Model, listing: Listing) -> Iterator[str]:
    """For versions that were rolled back and deleted, and that `listing` has again.

    They stay out: the same bad files may only have been copied anew.
    """
    before = model.listing.folders
    rejected = model.record.rejected if model.record and before else {}
    for version in listing.folders.keys() - before.keys():
        if version in rejected and rejected[version].fingerprint is None:
            yield f"version {version} is back, and still rolled back. Promote it, or renumber it."
