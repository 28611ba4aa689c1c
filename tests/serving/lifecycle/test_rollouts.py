import statistics
from collections import Counter

import numpy as np
import pytest

from serving.config.models import Rollout
from serving.errors import ServingError
from serving.lifecycle import rollout
from serving.lifecycle.evidence import BUCKET_RATIO, Evidence, Tally
from serving.lifecycle.record import SHADOW
from serving.lifecycle.table import pick
from serving.lifecycle.verdict import incompatibility, judge
from serving.protocol.messages import Difference
from serving.protocol.signature import Signature, TensorSpec, signature_def_map
from tests.serving.lifecycle.test_versions import ALL, specific, world_with

QUICK = {"step_seconds": 5, "min_requests": 100, "keep_previous_seconds": 100}
GOOD = Evidence(Tally(50), Tally(50))
BAD = Evidence(Tally(50, errors=10), Tally(50))


def rolling_out(evidence, **config):
    world = world_with({1: "good"}, rollout=QUICK, **config)
    world.put(2)
    world.evidence = evidence
    return world


def history(world):
    return [event.what for event in world.manager.models["m"].record.history]


def test_a_good_version_passes_each_stage():
    world = rolling_out(GOOD).run(60)
    assert [what.removeprefix("version 2 ") for what in history(world)[1:]] == [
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
    assert "too little traffic" in world.manager.models["m"].waiting


@pytest.mark.parametrize("config", [{}, specific(2)])
def test_a_restart_resumes_a_rollout(config):
    world = rolling_out(GOOD)
    world.configure(rollout=QUICK, **config)
    while "version 2 entered canary 25%" not in history(world):
        world.run(1)
    world.evidence = None
    world.restart_everything()
    assert world.run().serves() == 1
    assert world.manager.table.models["m"].experiment.share == 0.25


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
    assert world.manager.table.models["m"].shares == {1: 80, 2: 20}


def test_raising_a_share_moves_callers_one_way():
    keys = [b"%d" % i for i in range(4000)]
    before = [pick({1: 60, 2: 20, 3: 20}, key) for key in keys]
    after = [pick({1: 60, 2: 60, 3: 20}, key) for key in keys]
    assert Counter(before)[1] / len(keys) == pytest.approx(0.6, abs=0.03)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {2}


@pytest.mark.parametrize(
    ("bound", "outcome"),
    [
        ({}, "pass"),
        ({"max_difference": 0.4}, "fail"),
        ({"max_mean_difference": 0.05}, "fail"),
        ({"min_top1_agreement": 0.95}, "fail"),
        ({"max_difference": 0.5, "min_top1_agreement": 0.9}, "pass"),
    ],
)
def test_drift_fails_only_past_a_bound(bound, outcome):
    seen = Evidence(Tally(200), Tally(200), outputs={"y": Difference(0, 0.5, 20, 200, 200, 180)})
    assert judge([seen], Rollout(**bound), 999).outcome == outcome


def test_signature_changes():
    def defs(dtype="f4", shape=(-1, 3), name="x", outputs="y"):
        spec = TensorSpec(np.dtype(dtype), shape)
        return signature_def_map({"s": Signature({name: spec}, dict.fromkeys(outputs, spec))})

    assert not incompatibility(defs(), defs(shape=None))
    assert not incompatibility(defs(outputs="yz"), defs(outputs="wyz"))
    for changed in (defs("f8"), defs(shape=(-1, 4)), defs(name="z"), defs(outputs="yz"), b""):
        assert incompatibility(defs(), changed)


def simulate(random, errors, serving_errors, slowdown=1.0, rate=100):
    """A rollout with the default settings, judged every 5 s. Returns its outcome and its calls."""
    settings, stages, seen = Rollout(), [], 0

    def tally(calls, error_rate, factor):
        micros = random.lognormal(np.log(20_000 * factor), 0.5, calls)
        times = Counter(np.ceil(np.log(micros) / np.log(BUCKET_RATIO)).astype(int).tolist())
        return Tally(calls, int(random.binomial(calls, error_rate)), 0, dict(times))

    for stage in range(SHADOW, SHADOW + 1 + len(settings.steps)):
        stages.append(Evidence())
        for seconds in range(5, 10_000, 5):
            ours = int(
                random.binomial(5 * rate, rollout.share(stage, settings) or settings.shadow_rate)
            )
            theirs = ours if stage == SHADOW else 5 * rate - ours
            stages[-1].add(
                Evidence(tally(ours, errors, slowdown), tally(theirs, serving_errors, 1))
            )
            seen += ours
            if (outcome := judge(stages, settings, seconds).outcome) != "wait":
                break
        if outcome == "fail":
            break
    return outcome, seen


def test_under_one_percent_of_equally_good_versions_are_rejected():
    random = np.random.default_rng(0)
    outcomes = [
        simulate(random, rate, rate)[0] for rate in (0, 0.001, 0.01, 0.05) for _ in range(125)
    ]
    print("rejected", outcomes.count("fail"), "of", len(outcomes))
    assert outcomes.count("fail") < 0.01 * len(outcomes)


@pytest.mark.parametrize(("errors", "slowdown"), [(0.05, 1), (0, 3)])
def test_a_worse_version_is_rejected_soon(errors, slowdown):
    random = np.random.default_rng(1)
    outcomes, calls = zip(
        *(simulate(random, errors, 0.001, slowdown) for _ in range(200)), strict=True
    )
    print("calls to reject: median", statistics.median(calls), "most", max(calls))
    assert set(outcomes) == {"fail"}
    assert statistics.median(calls) < 500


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
    assert sorted(world.run().manager.models["m"].record.rejected) == [2, *range(51, 151)]
