"""Judges a candidate by counts. Pure, so that its error rates can be simulated."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from serving.config.models import EVERY_OUTPUT, Rollout
from serving.core.evidence import Difference, Evidence, bucket, quantile
from serving.protocol import protos

# Scores are log-likelihood ratios. The counts are looked at again and again, so the bar is high.
REJECT_SCORE = 8.0
# Above this, a stage waits for more calls, up to PATIENCE times `min_requests`.
DOUBT_SCORE = 0.6
PATIENCE = 5
# Run times closer than this are noise on any machine.
LATENCY_SLACK_SECONDS = 0.005


class Outcome(Enum):
    PASS = auto()
    FAIL = auto()
    WAIT = auto()
    UNMEASURED = auto()  # It waits, because a bound has had nothing to measure.


class Verdict(NamedTuple):
    outcome: Outcome
    why: str = ""


def surprise(hits: float, tries: float, chance: float) -> float:
    """How unlikely it is to see this many hits or more, if each try has this chance."""
    if not tries or hits / tries <= chance:
        return 0.0
    rate = hits / tries
    misses = (tries - hits) * math.log((1 - rate) / (1 - chance)) if hits < tries else 0.0
    return hits * math.log(rate / chance) + misses


def _excess(stages: Sequence[Evidence], fault: str) -> float:
    """Were the two alike, each fault would fall on the candidate as often as calls do.

    Where the serving version had fewer calls than the candidate, it is taken to have done on the
    rest as it has over all stages. With none of its own, it could otherwise never be the better.
    """
    usual = sum(getattr(s.serving, fault) for s in stages) / (
        sum(s.serving.calls for s in stages) or 1
    )
    ours = total = expected = 0.0
    for stage in stages:
        calls, other_calls = stage.candidate.calls, max(stage.serving.calls, stage.candidate.calls)
        faults = getattr(stage.candidate, fault) + getattr(stage.serving, fault)
        if faults := faults + (other_calls - stage.serving.calls) * usual:
            ours, total = ours + getattr(stage.candidate, fault), total + faults
            expected += faults * calls / (calls + other_calls)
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


def _bounds(
    whole: Evidence, settings: Rollout
) -> Iterator[tuple[str, str, float, dict[str, Difference]]]:
    """Each bound's setting, the output that it names, its value, and the outputs that it covers."""
    for setting in ("max_difference", "max_mean_difference", "min_top1_agreement"):
        for named, bound in getattr(settings, setting).items():
            covered = {
                name: seen
                for name, seen in whole.outputs.items()
                if named in (EVERY_OUTPUT, name) or name.endswith(f"/{named}")
            }
            yield setting, named, bound, covered


def _drift(whole: Evidence, settings: Rollout, enough: bool) -> str:
    for setting, _, bound, covered in _bounds(whole, settings):
        for name, seen in covered.items():
            agreeing, count, things = seen.agreement()
            if seen.mismatched:
                return f"{name} has another shape or dtype in {seen.mismatched} calls"
            if setting == "max_difference" and seen.largest > bound:
                return f"{name} differs by up to {seen.largest:.3g}, over {setting}"
            if setting == "max_mean_difference" and enough and seen.total > bound * seen.values:
                return (
                    f"{name} differs by {seen.total / seen.values:.3g} on average, over {setting}"
                )
            if setting == "min_top1_agreement" and enough and agreeing < bound * count:
                return f"{name} agrees in only {agreeing} of {count} {things}, under {setting}"
    return ""


def _unmeasured(whole: Evidence, settings: Rollout) -> str:
    for setting, named, _, covered in _bounds(whole, settings):
        agreement = setting == "min_top1_agreement"
        if not any(seen.rows if agreement else seen.values for seen in covered.values()):
            what = "no output" if named == EVERY_OUTPUT else f"no output {named}"
            seen = f"Compared so far: {', '.join(sorted(whole.outputs)) or 'none'}"
            why = " (calls that write state cannot be copied)" * bool(whole.skipped)
            return f"{setting} has had {what} to measure. {seen}{why}"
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
        return Verdict(Outcome.FAIL, worst)
    if drift := _drift(whole, settings, calls >= settings.min_requests):
        return Verdict(Outcome.FAIL, drift)
    if calls < settings.min_requests:
        return Verdict(
            Outcome.WAIT, f"too little traffic: {calls} of {settings.min_requests} calls"
        )
    if why := _unmeasured(whole, settings):
        return Verdict(Outcome.UNMEASURED, why)
    if scores[worst] > DOUBT_SCORE and calls < PATIENCE * settings.min_requests:
        return Verdict(Outcome.WAIT, f"more calls are needed to judge {worst}")
    if seconds < settings.step_seconds:
        return Verdict(
            Outcome.WAIT, f"{settings.step_seconds - seconds:.0f} s of this stage are left"
        )
    return Verdict(Outcome.PASS)


def incompatibility(serving: bytes, candidate: bytes) -> str:
    """Why a client of the first SignatureDefMap could break on the second, if it could."""
    old, new = (
        protos.SignatureDefMap.FromString(each).signature_def for each in (serving, candidate)
    )
    for name in sorted(name for name in old if not name.startswith("__saved_model_")):
        if name not in new:
            return f"the signature {name} is gone"
        if added := set(new[name].inputs) - set(old[name].inputs) - set(new[name].defaults):
            return f"the signature {name} needs the new input {min(added)}"
        if dropped := set(old[name].defaults) - set(new[name].defaults):
            return f"the signature {name} has no default for {min(dropped)} any more"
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
