import numpy as np
import pytest

from serving.core.calls import Options
from serving.core.evidence import Difference
from serving.engine.compare import Comparer, pack
from tests.serving.engine.test_batching import Functions
from tests.support.engine import answer

RUNS = [("s", {}, ("y",))]
SCORES = np.linspace(0.01, 0.2, 6)


def compare(calls, threshold=0.5):
    """Each call is the serving version's output and the candidate's."""
    comparer, whole = Comparer(), Difference()
    for theirs, ours in calls:
        reference = pack(RUNS, [{"y": np.asarray(theirs)}])
        whole = whole.plus(
            comparer.differences(RUNS, [{"y": np.asarray(ours)}], reference, threshold)["s/y"]
        )
    return whole


def words(*rows):
    return np.array([[word.encode() for word in row.split()] for row in rows], object)


@pytest.mark.parametrize(
    ("calls", "agreement"),
    [
        pytest.param([([[0.1, 0.9], [0.6, 0.4]], [[0.2, 0.8], [0.3, 0.7]])], 0.5, id="classes"),
        pytest.param([([[0.9], [0.2]], [[0.1], [0.8]])], 0, id="an inverted score"),
        pytest.param([([0.9, 0.2], [0.7, 0.3])], 1, id="a retrained score"),
        pytest.param([([s], [0.21 - s]) for s in SCORES], 0, id="rare clicks, ranked in reverse"),
        pytest.param([([s], [s * 2]) for s in SCORES], 1, id="rare clicks, ranked alike"),
        pytest.param([([s], [0.1]) for s in SCORES], 0, id="a constant score"),
        pytest.param([(0.9, 0.1)], 0, id="a scalar"),
        pytest.param([([3, 7], [3, 8])], 0.5, id="class ids"),
        pytest.param(
            [([[1, 2, 9]], [[11, 12, 19]])], 0, id="other items, whose largest id is last too"
        ),
        pytest.param([([[1, 2, 3, 4]], [[1, 3, 2, 5]])], 1, id="nearly the same items"),
        pytest.param([([[1, 2, 3, 4]], [[1, 7, 8, 9]])], 0, id="only the first item alike"),
        pytest.param([(words("a b", "c d"), words("a b", "d c"))], 0.5, id="strings"),
        pytest.param([([[True, False]], [[True, True]])], 0, id="flags"),
    ],
)
def test_agreement(calls, agreement):
    agreeing, count, _ = compare(calls).agreement()
    assert agreeing / count == agreement


def test_differences():
    assert compare([(words("a b"), words("a c"))]).largest == 1
    assert compare([(np.uint8([1]), np.uint8([3]))]).largest == 2
    assert compare([([1.0], [[1.0]]), ([1.0], [1])]).mismatched == 2
    assert compare([([2.0, -1.0], [0.2, -3.0])], threshold=0).agreeing_rows == 2


def test_a_mirrored_call_is_compared_with_what_the_serving_version_kept():
    serving, candidate = (
        Functions(f=lambda x: x),
        Functions(f=lambda x: np.where(x < 4, x + 1, np.inf)),
    )
    (kept,) = answer(serving.runner, "f", [[[1, 2], [3, 4]]], options=Options(keep_outputs=True))
    options = Options(judge=True, reference=kept.extra.outputs)
    (reply,) = answer(candidate.runner, "f", [[[1, 2], [3, 4]]], options=options)
    seen = reply.extra.differences["f/y"]
    assert (reply.body, reply.extra.non_finite, seen.largest, seen.total) == (b"", True, 1, 3)
