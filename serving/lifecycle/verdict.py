"""Judges a candidate by counts. Pure, so that its error rates can be simulated."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from serving.config.models import Rollout
from serving.lifecycle.evidence import Evidence, bucket, quantile
from serving.protocol import protos

# Scores are log-likelihood ratios. The counts are looked at again and again, so the bar is high.
REJECT_SCORE = 8.0
# Above this, a stage waits for more calls, up to PATIENCE times `min_requests`.
DOUBT_SCORE = 0.6
PATIENCE = 5
# Run times closer than this are noise on any machine.
LATENCY_SLACK_SECONDS = 0.005


class Verdict(NamedTuple):
    outcome: str  # pass, fail or wait
    why: str = ""


def surprise(hits: int, tries: int, chance: float) -> float:
    """How unlikely it is to see this many hits or more, if each try has this chance."""
    if not tries or hits / tries <= chance:
        return 0.0
    rate = hits / tries
    misses = (tries - hits) * math.log((1 - rate) / (1 - chance)) if hits < tries else 0.0
    return hits * math.log(rate / chance) + misses


def _excess(stages: Sequence[Evidence], fault: str) -> float:
    """Were the two alike, each fault would fall on the candidate as often as calls do."""
    ours = total = 0
    expected = 0.0
    for stage in stages:
        faults = getattr(stage.candidate, fault) + getattr(stage.serving, fault)
        if faults:
            ours, total = ours + getattr(stage.candidate, fault), total + faults
            expected += (
                faults * stage.candidate.calls / (stage.candidate.calls + stage.serving.calls)
            )
    return surprise(ours, total, expected / total) if total else 0.0


def _slowness(whole: Evidence, settings: Rollout) -> float:
    ours, theirs = whole.candidate.times, whole.serving.times
    if not ours or not theirs:
        return 0.0
    bar = bucket(quantile(theirs, 0.99) * settings.max_slowdown + LATENCY_SLACK_SECONDS)
    slow, usual = (sum(n for index, n in times.items() if index > bar) for times in (ours, theirs))
    calls, their_calls = sum(ours.values()), sum(theirs.values())
    # Its p99 must be over the bar, and it must be over it more often than the serving version.
    return min(
        surprise(slow, calls, 0.01), surprise(slow, slow + usual, calls / (calls + their_calls))
    )


def _drift(whole: Evidence, settings: Rollout, enough: bool) -> str:
    bounds = settings.max_difference, settings.max_mean_difference, settings.min_top1_agreement
    largest, mean, agreement = bounds
    for name, seen in whole.outputs.items():
        if seen.mismatched and bounds != (None, None, None):
            return f"{name} has another shape or dtype in {seen.mismatched} calls"
        if largest is not None and seen.largest > largest:
            return f"{name} differs by up to {seen.largest:.3g}, over max_difference"
        if enough and mean is not None and seen.total > mean * seen.values:
            average = seen.total / seen.values
            return f"{name} differs by {average:.3g} on average, over max_mean_difference"
        if enough and agreement is not None and seen.agreeing_rows < agreement * seen.rows:
            return f"{name} has the same top class in only {seen.agreeing_rows} of {seen.rows} rows"
    return ""


def judge(stages: Sequence[Evidence], settings: Rollout, seconds: float) -> Verdict:
    """On the last of `stages`, which has lasted `seconds`. Evidence from all of them counts."""
    whole = Evidence.total(stages)
    ours, theirs = whole.candidate, whole.serving
    scores = {
        f"{getattr(ours, fault)} {words} in {ours.calls} calls, against "
        f"{getattr(theirs, fault)} in {theirs.calls}": _excess(stages, fault)
        for fault, words in (("errors", "errors"), ("non_finite", "non-finite answers"))
    }
    p99s = [f"{quantile(each.times, 0.99) * 1e3:.1f} ms" for each in (ours, theirs)]
    scores[f"a p99 of {p99s[0]}, against {p99s[1]}"] = _slowness(whole, settings)
    worst = max(scores, key=lambda text: scores[text])
    calls = stages[-1].candidate.calls + stages[-1].skipped
    if scores[worst] >= REJECT_SCORE:
        return Verdict("fail", worst)
    if drift := _drift(whole, settings, calls >= settings.min_requests):
        return Verdict("fail", drift)
    if calls < settings.min_requests:
        return Verdict("wait", f"too little traffic: {calls} of {settings.min_requests} calls")
    if scores[worst] > DOUBT_SCORE and calls < PATIENCE * settings.min_requests:
        return Verdict("wait", f"more calls are needed to judge {worst}")
    if seconds < settings.step_seconds:
        return Verdict("wait", f"{settings.step_seconds - seconds:.0f} s of this stage are left")
    return Verdict("pass")


def incompatibility(serving: bytes, candidate: bytes) -> str:
    """Why a client of the first SignatureDefMap could break on the second, if it could."""
    old, new = (
        protos.SignatureDefMap.FromString(each).signature_def for each in (serving, candidate)
    )
    for name in sorted(name for name in old if not name.startswith("__saved_model_")):
        if name not in new:
            return f"the signature {name} is gone"
        if added := set(new[name].inputs) - set(old[name].inputs) - set(new[name].defaults):
            return f"{name} needs the new input {min(added)}"
        if dropped := set(old[name].defaults) - set(new[name].defaults):
            return f"{name} has no default for {min(dropped)} any more"
        if len(old[name].outputs) == 1 < len(new[name].outputs):
            return f"{name} has more than one output, which changes the form of REST replies"
        for side in ("inputs", "outputs"):
            before, after = getattr(old[name], side), getattr(new[name], side)
            for key in sorted(before):
                if key not in after:
                    return f"{name} has no {side[:-1]} {key} any more"
                if after[key].dtype != before[key].dtype:
                    return f"{key} of {name} has another dtype"
                if not _shapes_agree(before[key].tensor_shape, after[key].tensor_shape):
                    return f"{key} of {name} has another shape"
    return ""


def _shapes_agree(old: Any, new: Any) -> bool:
    if old.unknown_rank or new.unknown_rank:
        return True
    pairs = zip(old.dim, new.dim, strict=False)
    return len(old.dim) == len(new.dim) and all(
        a.size == b.size or -1 in (a.size, b.size) for a, b in pairs
    )
