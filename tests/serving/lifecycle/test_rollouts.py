from collections import Counter

import pytest

from serving.core.evidence import Evidence, Tally
from serving.core.routes import pick
from serving.errors import ServingError
from tests.serving.lifecycle.test_versions import ALL, specific, world_with
from tests.support.world import World

QUICK = {"step_seconds": 5, "min_requests": 100, "keep_previous_seconds": 100}
GOOD = Evidence(Tally(50), Tally(50))
BAD = Evidence(Tally(50, errors=10), Tally(50))


def rolling_out(evidence, **config):
    world = world_with({1: "good"}, rollout=QUICK, **config)
    world.put(2)
    world.evidence = evidence
    return world


def test_a_good_version_passes_each_stage():
    world = rolling_out(GOOD).run(60)
    assert [what.removeprefix("version 2 ") for what in world.history()[1:]] == [
        *("is a candidate", "entered shadow", "entered canary 5%", "entered canary 25%"),
        *("entered canary 50%", "was promoted"),
    ]
    assert (world.serves(), world.available()) == (2, {1, 2})
    assert world.run(100).available() == {2}


@pytest.mark.parametrize("config", [{}, ALL, {"version_labels": {"next": 2}}])
def test_a_bad_version_is_never_visible_and_stays_rejected(config):
    world = rolling_out(BAD, **config)
    assert all(world.run(1).available() == {1} for _ in range(60))
    world.restart_everything()
    assert world.run(60).available() == {1}
    assert world.loads.count(2) == 1
    world.evidence = GOOD
    world.put(2)
    assert world.run(60).serves() == 2


def test_too_little_traffic_waits_and_says_so():
    world = rolling_out(None).run(500)
    assert world.serves() == 1
    assert "too little traffic" in world.view()["rollout"]["waiting"]


@pytest.mark.parametrize("config", [{}, specific(2)])
def test_a_restart_resumes_a_rollout(config):
    world = rolling_out(GOOD)
    world.configure(rollout=QUICK, **config)
    while "version 2 entered canary 25%" not in world.history():
        world.run(1)
    world.evidence = None
    world.restart_everything()
    assert world.run().serves() == 1
    assert world.controller.table.models["m"].experiment.share == 0.25


@pytest.mark.parametrize("config", [{}, {"rollout": QUICK}, specific(2)])
def test_a_rollback_outlasts_restarts_and_new_files(config):
    world = world_with({1: "good", 2: "good"}, **config)
    world.decide("rollback")
    assert all(world.run(1).serves() for _ in range(20))
    assert world.available() == {1}
    world.put(2)
    world.restart_everything()
    assert world.run(60).available() == {1}
    world.decide("promote", version=2)
    assert world.run().serves() == 2


def test_a_rollback_to_a_warm_version_is_instant():
    world = rolling_out(GOOD).run(60)
    world.decide("rollback")
    assert world.run(1).serves() == 1


@pytest.mark.parametrize("config", [{}, {"rollout": QUICK}])
def test_a_rolled_back_version_answers_only_to_its_label(config):
    world = world_with({1: "good", 2: "good"}, version_labels={"a": 2}, **config)
    world.decide("rollback")
    world.restart_everything()
    assert all(world.run(1).serves() != 2 for _ in range(60))
    assert (world.serves(), world.serves("a"), world.loads.count(2)) == (1, 2, 2)


def test_a_rollback_reaches_a_warm_version_whose_folder_is_gone():
    world = rolling_out(GOOD).run(60)
    world.delete(1)
    world.run(2).decide("rollback")
    assert world.run(200).available() == {1}


def test_the_shadow_cannot_be_promoted():
    with pytest.raises(ServingError, match="is the shadow"):
        world_with({1: "good", 2: "good"}, shadow={"version": 2}).decide("promote", version=2)


def test_a_rollback_needs_a_good_version():
    with pytest.raises(ServingError, match="no good version before 1"):
        world_with({1: "good"}).decide("rollback")


def test_a_decision_holds_until_the_config_changes_that_field():
    world = world_with({1: "good", 2: "good", 3: "good"}, version_labels={"a": 1})
    world.decide("label", label="a", version=2)
    world.configure(version_labels={"a": 1, "b": 1})
    assert world.run().serves("a") == 2
    world.configure(version_labels={"a": 3})
    assert world.run().serves("a") == 3


def test_a_share_that_is_not_ready_goes_to_the_largest():
    contents = {1: "good", 2: "good", 3: "broken"}
    world = world_with(contents, traffic={"a": 50, 2: 20, "3": 30}, version_labels={"a": 1})
    assert world.controller.table.models["m"].shares == {1: 80, 2: 20}


def test_raising_a_share_moves_callers_one_way():
    keys = [b"%d" % i for i in range(4000)]
    before = [pick({1: 60, 2: 20, 3: 20}, key) for key in keys]
    after = [pick({1: 60, 2: 60, 3: 20}, key) for key in keys]
    assert Counter(before)[1] / len(keys) == pytest.approx(0.6, abs=0.03)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {2}


def test_a_rolled_back_number_that_is_published_again_stays_out_and_says_so():
    world = world_with({1: "good", 2: "good"})
    world.decide("rollback")
    world.run().delete(2)
    world.run().put(2)
    assert world.run().serves() == 1
    assert sum("version 2 is back, and still rolled back" in line for line in world.log) == 1


def test_only_so_many_deleted_versions_stay_rejected():
    world = world_with(dict.fromkeys(range(1, 151), "good"))
    world.decide("rollback", version=1)
    for version in range(3, 151):
        world.delete(version)
    assert sorted(world.run().model().record.rejected) == [2, *range(51, 151)]


@pytest.mark.parametrize("evidence", [GOOD, BAD], ids=["good", "bad"])
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.put(1),
        lambda w: (w.put(1, base="/n"), w.configure(base_path="/n", rollout=QUICK)),
        lambda w: (w.put(0, base="/n"), w.configure(base_path="/n", rollout=QUICK)),
    ],
    ids=["new files", "new base path", "new base path and a lower number"],
)
def test_other_files_are_a_candidate_whatever_their_number(change, evidence):
    world = world_with({1: "good"}, rollout=QUICK)
    before = world.route().instance
    change(world)
    assert all(world.run(1).route().instance == before for _ in range(30))
    world.restart_watcher()
    world.evidence = evidence
    assert all(world.run(1).serves() is not None for _ in range(90))
    assert (world.route().instance == before) == (evidence is BAD)
    assert ("was rejected" if evidence is BAD else "was promoted") in world.history()[-1]
    assert any("is a candidate" in what for what in world.history())


def test_files_that_changed_while_the_server_was_down_are_in_the_history():
    world = world_with({1: "good"}, rollout=QUICK)
    world.put(1)
    world.restart_everything()
    assert (world.run().serves(), world.history()[-1]) == (1, "version 1 went live without stages")


def test_a_superseded_candidate_does_not_come_back():
    world = rolling_out(None).run()
    world.put(3)
    world.run().evidence = BAD
    world.run().evidence = GOOD
    world.restart_everything()
    assert (world.run(200).available(), world.loads.count(2)) == ({1}, 1)


def test_a_restart_with_rollout_keeps_the_version_that_followed_a_rollback():
    world = world_with({1: "good", 2: "good"})
    world.decide("rollback")
    world.run().put(3)
    assert world.run().serves() == 3
    world.restart_everything()
    world.configure(rollout={})
    assert {world.run(1).serves() for _ in range(30)} == {None, 3}


def test_two_servers_on_one_state_folder_lose_no_decision():
    one, two = world_with({1: "good", 2: "good"}), World()
    two.storage, two.state_files = one.storage, one.state_files
    two.configure()
    two.run()
    one.decide("rollback")
    two.decide("label", label="old", version=2)
    for world in (one, two):
        assert (world.run().serves(), world.serves("old")) == (1, 2)
        world.restart_everything()
        assert (world.run().serves(), world.serves("old")) == (1, 2)


def test_a_rollback_that_is_not_stored_yet_outlasts_the_watcher():
    world = world_with({1: "good", 2: "good"})
    world.state_is_away = True
    world.decide("rollback")
    world.run(1).restart_watcher()
    assert world.run().serves() == 1
    world.state_is_away = False
    world.run(1).restart_everything()
    assert world.run().serves() == 1
