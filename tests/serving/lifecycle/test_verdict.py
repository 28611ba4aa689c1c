import statistics
from collections import Counter

import numpy as np
import pytest

from serving.config.models import Rollout
from serving.core.evidence import BUCKET_RATIO, Difference, Evidence, Tally
from serving.core.record import SHADOW
from serving.core.tensors import Signature, TensorSpec
from serving.lifecycle.rollout.stages import share
from serving.lifecycle.rollout.verdict import Outcome, incompatibility, judge
from serving.protocol.signature import signature_def_map


@pytest.mark.parametrize(
    ("bound", "outcome"),
    [
        ({}, Outcome.PASS),
        ({"max_difference": 0.4}, Outcome.FAIL),
        ({"max_mean_difference": 0.05}, Outcome.FAIL),
        ({"min_top1_agreement": 0.95}, Outcome.FAIL),
        ({"max_difference": 0.5, "min_top1_agreement": 0.9}, Outcome.PASS),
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
            ours = int(random.binomial(5 * rate, share(stage, settings) or settings.shadow_rate))
            theirs = ours if stage == SHADOW else 5 * rate - ours
            stages[-1].add(
                Evidence(tally(ours, errors, slowdown), tally(theirs, serving_errors, 1))
            )
            seen += ours
            if (outcome := judge(stages, settings, seconds).outcome) != Outcome.WAIT:
                break
        if outcome == Outcome.FAIL:
            break
    return outcome, seen


def test_under_one_percent_of_equally_good_versions_are_rejected():
    random = np.random.default_rng(0)
    outcomes = [
        simulate(random, rate, rate)[0] for rate in (0, 0.001, 0.01, 0.05) for _ in range(125)
    ]
    print("rejected", outcomes.count(Outcome.FAIL), "of", len(outcomes))
    assert outcomes.count(Outcome.FAIL) < 0.01 * len(outcomes)


@pytest.mark.parametrize(("errors", "slowdown"), [(0.05, 1), (0, 3)])
def test_a_worse_version_is_rejected_soon(errors, slowdown):
    random = np.random.default_rng(1)
    outcomes, calls = zip(
        *(simulate(random, errors, 0.001, slowdown) for _ in range(200)), strict=True
    )
    print("calls to reject: median", statistics.median(calls), "most", max(calls))
    assert set(outcomes) == {Outcome.FAIL}
    assert statistics.median(calls) < 500


@pytest.mark.parametrize(
    "bound",
    [
        {"max_difference": 1},
        {"max_mean_difference": 1},
        {"min_top1_agreement": 0},
        {"max_difference": {"z": 1}},
    ],
)
def test_a_bound_that_measured_nothing_has_not_been_met(bound):
    outputs = {"s/y": Difference(values=9, rows=9)} if "z" in str(bound) else {}
    found = judge([Evidence(Tally(200), Tally(200), outputs=outputs)], Rollout(**bound), 999)
    assert (found.outcome, next(iter(bound)) in found.why) == (Outcome.UNMEASURED, True)


def test_a_bound_may_name_its_outputs():
    outputs = {"s/score": Difference(0, 0.01, 1, 200), "s/debug": Difference(0, 99, 99, 200)}
    seen = [Evidence(Tally(200), Tally(200), outputs=outputs)]
    bounds = 0.1, {"score": 0.1}, {"s/score": 0.1, "debug": 100}, {"score": 0.001}
    found = [judge(seen, Rollout(max_difference=each), 999).outcome.name for each in bounds]
    assert found == ["FAIL", "PASS", "PASS", "FAIL"]


def test_a_canary_is_judged_although_the_serving_version_gets_no_calls():
    stages = [Evidence(Tally(200), Tally(200)), Evidence(Tally(200, errors=200))]
    assert judge(stages, Rollout(), 999).outcome is Outcome.FAIL
