import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.lifecycle.eviction import MAX_LOADING, Resident, Usage, plan


def loaded(name, used_at, calls=1, size=1, **state):
    return Resident(name, size, Usage(0, used_at, calls), **state)


def waiting(name, woken_at=0, size=1):
    return Resident(name, size, Usage(woken_at, woken_at), started=False)


@pytest.mark.parametrize(
    ("residents", "leaving", "starting"),
    [
        pytest.param([loaded("a", 1), waiting("n")], [], ["n"], id="room"),
        pytest.param(
            [loaded("a", 2), loaded("b", 1), loaded("c", 3), waiting("n")],
            ["b"],
            ["n"],
            id="oldest",
        ),
        pytest.param(
            [loaded("hot", 1, 9), loaded("b", 2), loaded("c", 3), waiting("n")],
            ["b"],
            ["n"],
            id="hot",
        ),
        pytest.param(
            [loaded("a", 1, stays=True), Resident("pinned", 2), waiting("n")],
            [],
            [],
            id="none may leave",
        ),
        pytest.param([loaded("a", 1), waiting("n", size=4)], [], [], id="too large"),
        pytest.param(
            [loaded("hot", 1, 9, 2), loaded("b", 9, 0, loading=True), waiting("n")],
            [],
            [],
            id="flood",
        ),
        pytest.param(
            [loaded("a", 1, size=2), loaded("b", 2, size=2)], ["a"], [], id="one has grown"
        ),
    ],
)
def test_who_leaves(residents, leaving, starting):
    assert plan(residents, 3, 10) == (leaving, starting)


STATES = st.fixed_dictionaries(dict.fromkeys(("started", "loading", "stays"), st.booleans()))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3), STATES), max_size=20),
    st.integers(1, 40),
)
def test_nothing_starts_beyond_the_budget_and_nothing_busy_leaves(rows, budget):
    residents = {
        n: Resident(n, size, Usage(n, n, calls), **state)
        for n, (size, calls, state) in enumerate(rows)
    }
    leaving, starting = plan(list(residents.values()), budget, 99)
    kept = [e for n, e in residents.items() if (e.started and n not in leaving) or n in starting]
    assert not starting or sum(each.size for each in kept) <= budget
    assert len(starting) <= MAX_LOADING
    assert not any(residents[name].stays or residents[name].loading for name in leaving)
