import json
import threading
from collections import Counter, deque

import numpy as np
import pytest

from deployments.replica.work import give_back
from serving.engine.runner import Runner
from serving.errors import Code, invalid
from serving.loaders.base import LoadOptions, Servable
from serving.protocol.messages import NOT_RUN, Call, Method
from serving.protocol.signature import Signature, TensorSpec

SIDES = [{"x": TensorSpec(np.dtype("f"))}] * 2


@pytest.fixture(autouse=True)
def only_slow_is_slow(monkeypatch):
    monkeypatch.setattr("serving.engine.ahead._QUICK_SECONDS", 0.25)


class Model(Servable):
    """Answers one message, in which each call sends its own index."""

    fresh_outputs = True
    signatures = dict.fromkeys(("read", "fail", "slow", "reuse"), Signature(*SIDES)) | {
        "write": Signature(*SIDES, writes_state=True)
    }

    def __init__(self, takes_back=False):
        self.todo, self.done, self.early, self.runs = deque(), deque(), [], Counter()
        self.takes_back, self.buffer = takes_back, np.zeros(1, "f")

    def run(self, signature, inputs, outputs):
        self.runs[signature] += 1
        self.buffer[:] = inputs["x"]
        if signature == "fail":
            raise invalid("No.")
        if signature == "slow" and self.takes_back:
            self.early += give_back(self.todo, self.done)
        threading.Event().wait(0.3 * (signature == "slow"))
        return {"x": self.buffer} if signature == "reuse" else inputs

    def answer(self, *names, seconds=9):
        for index, name in enumerate(names):
            body = json.dumps({"signature_name": name, "inputs": [index]}).encode()
            self.todo.append(Call(index, Method.REST_PREDICT, 0, seconds, memoryview(body)))
        Runner("m", 1, self, LoadOptions()).answer(self.todo, self.done, None)
        replies = sorted([*self.early, *self.done], key=lambda reply: reply.index)
        return [reply.code or json.loads(reply.body)["outputs"] for reply in replies]


def test_each_call_gets_its_own_answer_or_error():
    model, bad = Model(), Code.INVALID_ARGUMENT
    answers = model.answer("read", "read", "fail", "read", "write", "unknown", "read")
    assert answers == [[0], [1], bad, [3], [4], bad, [6]]
    assert model.runs == {"read": 4, "fail": 1, "write": 1}


def test_a_slow_call_holds_up_no_other_and_none_that_wrote_state_is_given_back():
    assert Model(True).answer("read", "slow", "read") == [NOT_RUN, [1], NOT_RUN]
    assert Model(True).answer("write", "slow", "write") == [[0], [1], NOT_RUN]


def test_a_call_that_expires_behind_a_slow_one_never_runs():
    model = Model()
    assert model.answer("slow", "read", seconds=0.25)[1] == Code.DEADLINE_EXCEEDED
    assert model.runs == {"slow": 1}


def test_a_call_that_expires_while_the_others_are_decoded_never_runs():
    model = Model()
    assert model.answer("write", "read", seconds=1e-9) == [Code.DEADLINE_EXCEEDED] * 2
    assert not model.runs


def test_a_servable_may_reuse_its_output():
    model = Model()
    model.fresh_outputs = Servable.fresh_outputs
    assert model.answer("reuse", "reuse", "reuse") == [[0], [1], [2]]
