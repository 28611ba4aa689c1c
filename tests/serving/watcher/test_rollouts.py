"""Verdicts on evidence that a real gateway gathered from real SavedModels."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.support.engine import export
from tests.support.inprocess import InProcess
from tests.support.server import until

QUICK = {"step_seconds": 0, "min_requests": 20, "shadow_rate": 1, "steps": [50]}


def publish(target, function, **held):
    export(target.with_name("draft"), function, **held).rename(target)
    return target.parent


def verdict(server, version, call):
    """Calls until the rollout ends. Gives its last event, and every reply."""
    replies = []

    def ended():
        replies.extend(call() for _ in range(10))
        last = server.get("/admin/models/m/history").json()["history"][-1]
        return (
            last["what"].startswith(f"version {version} was") and f"{last['what']}: {last['why']}"
        )

    return until(ended, 60), replies


def clicks(weight):
    return lambda x: tf.sigmoid(x[:, None] * weight)


def items(first):
    return lambda x: tf.cast(x[:, None] * 0, tf.int32) + tf.range(first, first + 5)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        pytest.param(clicks(6.0), clicks(-6.0), "rejected in shadow", id="inverted clicks"),
        pytest.param(clicks(6.0), clicks(5.0), "promoted", id="retrained clicks"),
        pytest.param(items(0), items(50), "rejected in shadow", id="other items"),
    ],
)
def test_agreement_decides(tmp_path, old, new, said):
    model = {"name": "m", "base_path": publish(tmp_path / "m/1", old)}
    random = np.random.default_rng(0)
    with InProcess(tmp_path, model | {"rollout": QUICK | {"min_top1_agreement": 0.9}}) as server:
        server.wait_for("m", 1)
        publish(tmp_path / "m/2", new)
        last, replies = verdict(server, 2, lambda: server.predict("m", [random.normal()]))
    assert said in last
    assert said == "promoted" or {reply.version for reply in replies} == {1}


def test_a_bound_on_an_output_that_is_not_there_holds_the_rollout(tmp_path):
    model = {"name": "m", "base_path": publish(tmp_path / "m/1", clicks(1.0))}
    with InProcess(tmp_path, model | {"rollout": QUICK | {"max_difference": {"z": 9}}}) as server:
        server.wait_for("m", 1)
        publish(tmp_path / "m/2", clicks(1.5))
        until(lambda: server.predict("m") and "no output z" in server.version("m", 2)["reason"])
        assert server.admin("m")["rollout"]["stage"] == "shadow"


@pytest.mark.parametrize(("step", "keys"), [(100, [""]), (50, [f"user{i}" for i in range(20)])])
def test_a_canary_that_fails_every_call_is_rejected(tmp_path, step, keys):
    model = {"name": "m", "base_path": publish(tmp_path / "m/1", lambda x: x + 1)}
    rollout = QUICK | {"steps": [step], "step_seconds": 1.5, "min_requests": 50}
    with InProcess(tmp_path, model | {"rollout": rollout}) as server:

        def call(x, key):
            return server.predict("m", [x], headers={"X-Routing-Key": key})

        server.wait_for("m", 1)
        publish(tmp_path / "m/2", lambda x, w: tf.gather(w, tf.cast(x, tf.int32)), w=[2.0])
        key, *_ = until(lambda: [key for key in keys if call(0, key).version == 2])
        last, replies = verdict(server, 2, lambda: call(5, key))
    assert "rejected in canary" in last
    assert {reply.body for reply in replies} == {b'{"predictions":[6.0]}'}


def test_new_files_under_the_serving_number_are_judged(tmp_path):
    model = {"name": "m", "base_path": publish(tmp_path / "m/1", lambda x, w: x + w, w=1.0)}
    with InProcess(tmp_path, model | {"rollout": QUICK}) as server:
        server.wait_for("m", 1)
        until(lambda: server.history("m"))
        bad = export(tmp_path / "bad", lambda x, w: x / x * w, w=1.0)
        shutil.copytree(bad, tmp_path / "m/1", dirs_exist_ok=True)
        last, replies = verdict(server, 1, lambda: server.predict("m", [0]))
        assert "non-finite" in last
        assert {reply.body for reply in replies} == {b'{"predictions":[1.0]}'}
        assert [each["state"] for each in server.admin("m")["versions"]] == [
            "REJECTED",
            "AVAILABLE",
        ]


def test_lines_and_evidence_arrive_once_although_answers_are_lost(tmp_path):
    base = publish(tmp_path / "m/1", clicks(1.0))
    publish(tmp_path / "m/2", clicks(2.0))
    model = {"name": "m", "base_path": base, "shadow": {"version": 2, "rate": 1}}
    with InProcess(tmp_path, model, access_log=True) as server:
        server.wait_for("m", 1, 2)
        lost = []
        server.drops = lambda method: method == "sync" and not lost.append(1)
        server.predict("m", headers={"X-Request-Id": "first"})
        until(lambda: len(lost) > 2)
        server.predict("m", headers={"X-Request-Id": "second"})
        server.drops = lambda _: False
        until(
            lambda: (
                "id=second" in server.log()
                and server.admin("m")["shadow"]["candidate"]["calls"] == 2
            )
        )
        assert server.log().count("id=first") == 1
