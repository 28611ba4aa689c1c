"""What composite versions ask of the models that they use, and whether those are ready."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from serving.core.routes import ModelSpec
from serving.core.specs import Spec
from serving.lifecycle import policy
from serving.lifecycle.state import Model, Parts, Phase, Wait

Find = Callable[[str], Model | None]  # A model that is served, by its name.


def composite_specs(model: Model) -> list[Spec]:
    """Its versions that use other models, and are wanted or still have a process."""
    wanted = () if model.desired.removed else filter(None, map(model.spec, model.status.aspired))
    live = [
        each.spec for each in model.status.instances.values() if each.phase is not Phase.STOPPING
    ]
    return [spec for spec in (*wanted, *live) if spec.traits.uses]


def survey(specs: Mapping[str, list[Spec]], find: Find) -> dict[str, Parts]:
    """`specs` has each model's composite versions. Gives the Parts of every model involved."""
    graph = {
        name: {use.name for s in each for use in s.traits.uses} for name, each in specs.items()
    }
    found: dict[str, Parts] = {}
    for name, each in specs.items():
        waits = {spec.traits.uses: _wait(name, spec.traits.uses, graph, find) for spec in each}
        found[name] = replace(found.get(name, Parts()), waits=waits)
        for use in (use for uses in waits for use in uses if use.version is not None):
            parts = found.get(use.name, Parts())
            found[use.name] = replace(parts, kept={**parts.kept, use.version: name})
    return found


def _path(start: str, goal: str, graph: Mapping[str, set[str]]) -> list[str]:
    paths, todo = {start: [start]}, [start]
    while todo and goal not in paths:
        for name in sorted(graph.get(last := todo.pop(), set()) - paths.keys()):
            paths[name] = [*paths[last], name]
            todo.append(name)
    return paths.get(goal, [])


def _wait(
    name: str, uses: tuple[ModelSpec, ...], graph: Mapping[str, set[str]], find: Find
) -> Wait | None:
    for use in uses:
        if cycle := _path(use.name, name, graph):
            return Wait(f"Models use each other in a cycle: {' > '.join([name, *cycle])}.", True)
    waits = filter(None, [_wait_for(use, find(use.name)) for use in uses])
    return max(waits, key=lambda wait: wait.lasting, default=None)


def _wait_for(use: ModelSpec, part: Model | None) -> Wait | None:
    if not part:
        return Wait(f"It uses {use.name}, and there is no such model.", True)
    version = part.status.labels.get(use.label) if use.label else use.version
    version = part.status.default if use == ModelSpec(use.name) else version
    if version is not None and version in part.serving and part.serving[version].announced:
        return None
    if use.label and part.record and use.label not in policy.label_targets(part):
        return Wait(
            f"It uses the label {use.label} of {use.name}, and there is no such label.", True
        )
    which = use.name if version is None else f"version {version} of {use.name}"
    problem = part.listing.problem
    if version is not None and version not in part.serving and part.listing.folders:
        missing = "It is not in its base path." * (version not in part.listing.folders)
        problem = missing or part.problem(version) or problem
    if problem:
        return Wait(f"It uses {which}, which cannot load: {problem}", True)
    return Wait(f"It waits for {which}.", False)
