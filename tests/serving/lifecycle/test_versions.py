from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from serving.core.evidence import Evidence, Tally
from serving.core.reports import Stuck
from serving.errors import ServingError
from serving.lifecycle import controller
from tests.support.world import World

ALL = {"model_version_policy": {"all": {}}}


def specific(*versions):
    return {"model_version_policy": {"specific": {"versions": versions}}}


def latest(count):
    return {"model_version_policy": {"latest": {"num_versions": count}}}


def world_with(contents, flags=None, **config):
    world = World(**flags or {})
    for version, content in contents.items():
        world.put(version, content)
    world.configure(**config)
    return world.run()


@pytest.mark.parametrize(
    ("config", "contents", "available", "default"),
    [
        pytest.param({}, {1: "good", 2: "good"}, {2}, 2, id="latest"),
        pytest.param(latest(2), {1: "good", 2: "good", 3: "good"}, {2, 3}, 3, id="latest-2"),
        pytest.param(ALL, {-3: "good", 0: "good", 2: "broken"}, {-3, 0}, 0, id="all"),
        pytest.param(specific(1, 5), {1: "good", 2: "good"}, {1}, 1, id="specific"),
        pytest.param({}, {1: "good", 2: "broken", 3: "half"}, {1}, 1, id="falls-back"),
        pytest.param({}, {1: "good", 2: "crashes"}, {1}, 1, id="falls-back-from-a-crash"),
        pytest.param(specific(2), {1: "good", 2: "broken"}, set(), None, id="never-guesses"),
        pytest.param(
            {"version_labels": {"a": 2}} | specific(1),
            {1: "good", 2: "good"},
            {1, 2},
            1,
            id="label-keeps-loaded",
        ),
        pytest.param(
            {"version_labels": {"a": 1}} | specific(2),
            {1: "good", 2: "broken"},
            {1},
            1,
            id="label-stands-in",
        ),
        pytest.param({"shadow": {"version": 2}}, {1: "good", 2: "good"}, {1, 2}, 1, id="shadow"),
        pytest.param(
            {"shadow": {"version": 2}},
            {1: "broken", 2: "good"},
            {2},
            None,
            id="shadow-never-stands-in",
        ),
    ],
)
def test_cold_start(config, contents, available, default):
    world = world_with(contents, **config)
    assert (world.available(), world.serves()) == (available, default)


@pytest.mark.parametrize(
    ("change", "ends_on"),
    [
        pytest.param(lambda w: w.put(3), 3, id="swap"),
        pytest.param(lambda w: w.put(3, "half"), 2, id="half-copied"),
        pytest.param(lambda w: w.put(3, "broken"), 2, id="broken"),
        pytest.param(lambda w: w.put(3, "crashes"), 2, id="crashes"),
        pytest.param(lambda w: w.put(3, "hangs"), 2, id="hangs"),
        pytest.param(lambda w: w.delete(2), 1, id="newest-deleted"),
        pytest.param(lambda w: w.storage.clear(), 2, id="emptied"),
        pytest.param(lambda w: w.outage.add("/m"), 2, id="outage"),
        pytest.param(lambda w: w.put(2, "broken"), 2, id="live-version-corrupted"),
        pytest.param(lambda w: w.put(2, "half"), 2, id="live-version-half-deleted"),
        pytest.param(lambda w: w.configure(**specific(9)), 2, id="absent-version-named"),
        pytest.param(lambda w: w.configure(base_path="/typo"), 2, id="base-path-mistyped"),
        pytest.param(lambda w: (w.put(1, base="/n"), w.configure(base_path="/n")), 1, id="moved"),
    ],
)
def test_a_version_serves_throughout(change, ends_on):
    world = world_with({1: "good", 2: "good"}, {"load_timeout_seconds": 30})
    change(world)
    for _ in range(150):
        assert world.run(1).serves() in (2, ends_on)
    assert world.available() == {ends_on}


def test_states_of_a_swap():
    world, seen = world_with({1: "good"}), []
    world.put(2)
    for _ in range(20):
        if world.run(1).states() not in seen:
            seen.append(world.states())
    assert seen == [
        {2: "START", 1: "AVAILABLE"},
        {2: "LOADING", 1: "AVAILABLE"},
        {2: "AVAILABLE", 1: "UNLOADING"},
        {2: "AVAILABLE", 1: "END"},
    ]
    assert world.replicas() == [1]


def test_retries_end_and_start_afresh_when_the_files_change():
    flags = {"max_num_load_retries": 2, "load_retry_interval_micros": 30e6}
    world = world_with({1: "good", 2: "broken"}, flags)
    assert (world.loads.count(2), world.states()[2]) == (1, "LOADING")
    assert (world.run(300).loads.count(2), world.states()[2]) == (3, "END")
    world.put(2)
    assert world.run().available() == {2}


def test_a_load_that_never_ends_fails_with_a_reason():
    world = world_with({1: "hangs"}, {"load_timeout_seconds": 10})
    assert "still loading after 10 s" in world.controller.table.models["m"].statuses[0].message


def test_files_that_change_during_a_load_never_go_live():
    world = world_with({1: "good"})
    world.put(2)
    world.run(6).put(2, "half")
    assert world.run().available() == {1}


@pytest.mark.parametrize(
    "change", [lambda w: w.put(1), lambda w: (w.put(1, base="/n"), w.configure(base_path="/n"))]
)
def test_other_files_under_the_same_number_are_a_swap(change):
    world = world_with({1: "good"})
    before = world.controller.table.models["m"].versions[1].instance
    change(world)
    assert all(world.run(1).serves() == 1 for _ in range(20))
    assert world.controller.table.models["m"].versions[1].instance != before
    assert world.replicas() == [1]


@pytest.mark.parametrize(("content", "ends_on"), [("good", 2), ("broken", 1), ("half", 1)])
def test_a_label_moves_only_to_a_warm_version(content, ends_on):
    world = world_with({1: "good"}, version_labels={"stable": 1}, **specific(1))
    world.put(2, content)
    world.configure(version_labels={"stable": 2}, **specific(2))
    assert all(world.run(1).serves("stable") in (1, ends_on) for _ in range(30))
    assert world.available() == {ends_on}


def test_a_warning_is_logged_once():
    world = world_with({1: "good"})
    world.outage.add("/m")
    assert sum("cannot list" in line for line in world.run(100).log) == 1


def test_one_model_delays_no_other():
    world = World()
    world.put(1, "hangs", "/a"), world.put(1, base="/c")
    world.configure_all([{"name": name, "base_path": f"/{name}"} for name in "abc"])
    assert world.run(10).serves(name="c") == 1
    assert not world.controller.table.ready


def test_a_model_added_later_leaves_the_server_ready():
    world = world_with({1: "good"})
    world.configure_all([{"name": "m", "base_path": "/m"}, {"name": "n", "base_path": "/none"}])
    assert world.run().controller.table.ready


def test_a_removed_model_unloads():
    world = world_with({1: "good"})
    world.configure_all([])
    assert (world.run().states(), world.replicas()) == ({1: "END"}, [])


@pytest.mark.parametrize(("content", "ends_on"), [("good", 2), ("broken", 1)])
def test_unload_first_never_holds_two(content, ends_on):
    world = world_with({1: "good"}, swap="unload_first")
    world.put(2, content)
    assert all(len(world.run(1).replicas()) <= 1 for _ in range(200))
    assert world.serves() == ends_on
    assert world.loads.count(2) == 1


def test_the_platform_cannot_change():
    world = world_with({1: "good"})
    with pytest.raises(ServingError, match="platform cannot change"):
        world.configure(model_platform="tflite")
    assert world.run().serves() == 1


def test_a_draining_version_stays_until_its_calls_end():
    world = world_with({1: "good"})
    world.more_load = {world.route().instance: 1}
    world.put(2)
    assert world.run(100).states() == {2: "AVAILABLE", 1: "UNLOADING"}


def test_a_load_that_failed_for_a_passing_cause_is_tried_for_ever():
    world = world_with({1: "good"}, {"max_num_load_retries": 1, "load_retry_interval_micros": 1e6})
    world.short_of_memory = True
    world.put(2)
    assert (world.run(3000).states(), world.loads.count(2) < 20) == (
        {2: "END", 1: "AVAILABLE"},
        True,
    )
    world.short_of_memory = False
    assert world.run(620).available() == {2}


def test_the_admin_api_says_available_only_once_every_gateway_has_the_version():
    world = world_with({1: "good"})
    world.gateway_lags = True
    world.put(2)
    assert [each["state"] for each in world.run(12).view()["versions"]] == ["LOADING", "UNLOADING"]
    world.gateway_lags = False
    assert world.run(1).view()["versions"][0]["state"] == "AVAILABLE"


def test_an_exception_in_one_model_stops_no_other(monkeypatch):
    world, step = World(), controller.step
    world.put(1)
    world.configure_all([{"name": name, "base_path": "/m"} for name in "mn"])
    world.run().restart_watcher()
    monkeypatch.setattr(
        controller,
        "step",
        lambda wanted, *rest: step(wanted, *rest) if wanted.config.name == "n" else 1 / 0,
    )
    world.put(2)
    world.tolerates_faults = True
    assert (world.run().serves(), world.serves(name="n")) == (1, 2)
    assert "ZeroDivisionError" in world.view()["warnings"][0]
    monkeypatch.undo()
    assert (world.run().serves(), world.view()["warnings"]) == (2, [])


@pytest.mark.parametrize(("content", "replaced"), [("good", True), ("stateful", False)])
@pytest.mark.parametrize("isolation", ["shared", "dedicated"])
def test_an_upgrade_is_a_swap_that_leaves_state_alone(content, replaced, isolation):
    world = world_with({1: content}, isolation=isolation)
    before = world.route().host
    world.restart_watcher(release="2")
    assert all(world.run(1).route().replicas for _ in range(30))
    assert (world.route().host != before, world.replicas()) == (replaced, [1])
    assert bool(world.view()["warnings"]) != replaced


@pytest.mark.parametrize(
    ("content", "share", "replaced"),
    [("good", 0.1, False), ("good", 0.5, True), ("stateful", 0.9, False), ("stateful", 1, True)],
)
def test_replicas_whose_threads_are_lost_are_replaced(content, share, replaced):
    world = world_with({1: content})
    before = world.route().instance
    world.stuck = {before: Stuck(share, 8)}
    assert all(world.run(1).serves() for _ in range(30))
    assert (world.route().instance != before) == replaced
    assert any("8 runs do not end" in line for line in world.log) == replaced


versions = st.integers(1, 4)


class Mistakes(RuleBasedStateMachine):
    """Once a model and its label serve, nothing here may make either fail."""

    def __init__(self):
        super().__init__()
        self.config = {"version_labels": {"stable": 1}}
        self.world = world_with({1: "good"}, {"load_timeout_seconds": 20}, **self.config)

    @rule(
        version=versions,
        content=st.sampled_from(["good", "half", "broken", "crashes", "hangs"]),
        base=st.sampled_from(["/m", "/n"]),
    )
    def publish_or_corrupt(self, version, content, base):
        self.world.put(version, content, base)

    @rule(version=versions)
    def delete(self, version):
        self.world.delete(version)

    @rule(
        change=st.one_of(
            versions.map(lambda v: {"version_labels": {"stable": v}}),
            versions.map(specific),
            st.sampled_from([ALL, latest(1), latest(2), {"base_path": "/m"}, {"base_path": "/n"}]),
            st.sampled_from(
                [{"freeze": False}, {"isolation": "shared"}, {"isolation": "dedicated"}]
            ),
            st.sampled_from(
                [{"rollout": None}, {"rollout": {"step_seconds": 1, "min_requests": 1}}]
            ),
        )
    )
    def reload(self, change):
        self.config |= change
        self.world.configure(**{k: v for k, v in self.config.items() if v is not None})

    @rule(action=st.sampled_from(["promote", "rollback"]), version=st.none() | versions)
    def decide(self, action, version):
        with suppress(ServingError):
            self.world.decide(action, version=version)

    @rule(errors=st.sampled_from([0, 50]))
    def change_evidence(self, errors):
        self.world.evidence = Evidence(Tally(50, errors), Tally(50))

    @rule()
    def outage(self):
        self.world.outage ^= {"/m"}

    @rule(release=st.sampled_from("12"))
    def restart_watcher(self, release):
        self.world.restart_watcher(release)

    @rule(seconds=st.integers(1, 30))
    def wait(self, seconds):
        for _ in range(seconds):
            self.serves()

    @invariant()
    def serves(self):
        assert self.world.run(1).serves() is not None
        assert self.world.serves("stable") is not None
        assert all(
            i.spec.fingerprint.startswith("good") for i in self.world.model().serving.values()
        )


TestMistakes = Mistakes.TestCase
TestMistakes.settings = settings(max_examples=150, stateful_step_count=40)
