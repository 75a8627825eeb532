import pytest
from hypothesis import given
from hypothesis import strategies as st

from longrein.core.timeline import ACTIVITIES, Phase, phases, shares

spans = st.tuples(st.integers(0, 20), st.integers(0, 20)).map(sorted)


def test_an_episode_sets_up_samples_uses_tools_and_is_graded():
    assert list(phases(0, [(6, 7), (1, 3), (2, 4)], grading=2, stop=10)) == [
        ("setup", 0, 1),
        ("sampling", 1, 3),
        ("sampling", 3, 4),
        ("tools", 4, 6),
        ("sampling", 6, 7),
        ("tools", 7, 8),
        ("grading", 8, 10),
    ]


def test_a_moment_is_divided_among_what_is_under_way():
    found = shares([Phase("sampling", -5, 4), Phase("tools", 2, 4), Phase("learning", 6, 9)], 0, 10)
    assert {name: seconds for name, seconds in found.items() if seconds} == {
        "sampling": 3,
        "tools": 1,
        "learning": 3,
        "waiting": 3,
    }


@given(st.lists(st.tuples(st.sampled_from(ACTIVITIES), spans)), spans)
def test_the_shares_add_up_to_the_whole(each, whole):
    found = shares([Phase(activity, *span) for activity, span in each], *whole)
    assert min(found.values()) >= 0
    assert sum(found.values()) == pytest.approx(whole[1] - whole[0])
