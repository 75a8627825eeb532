from dataclasses import replace

import pytest

from longrein.algorithms.branches import Backplay
from longrein.core.algorithm import PlayedEpisode, TaskHistory
from longrein.core.episode import Parent

REFERENCE = PlayedEpisode(None, 0, 0, 0, 1.0, True, 8)


def choices(*passes, reference=None, rule=None, **marks):
    """Play groups of four episodes with eight calls, of which so many pass. Give the prefix that follows each.

    A prefix of a success is its number of calls, and one of a failure is that number's negative.
    """
    rule, groups, prefix, found = rule or Backplay(), [], None, []
    for step, passed in enumerate(passes, 1):
        group = [PlayedEpisode(4 * step + n, step, 0, n, float(n < passed), n < passed, 8) for n in range(4)]
        if prefix and prefix.calls:
            parent = prefix.parent
            place = (parent.step, parent.group, parent.sample) if parent.id else (None, None, None)
            group = [replace(episode, parent=Parent(*place, prefix.calls, 0), **marks) for episode in group]
        groups.append(group)
        history = TaskHistory("task", step + 1, groups)
        prefix = rule.prefix(replace(history, reference=reference) if rule.needs_reference(history) else history)
        found.append(prefix.calls * (1 if prefix.parent.passed else -1) if prefix else 0)
    return found


@pytest.mark.parametrize(
    ("passes", "prefixes"),
    [
        ([0, 0, 0], [0, 0, 0]),
        ([4, 4], [0, 0]),
        ([2, 3, 2], [0, 0, 0]),
        ([2, 0, 2, 3, 4, 2], [0, 4, 4, 2, 0, 0]),
        ([1, 0, 0, 0, 4], [4, 6, 7, 7, 5]),
        ([1, 4, 0, 0, 4, 0], [4, 2, 3, 3, 1, 2]),
        ([3, 4, 2, 4, 4, 4], [0, -4, -4, -6, -7, 0]),
        ([3, 4, 0, 0], [0, -4, -2, 0]),
    ],
)
def test_backplay_keeps_about_half_of_a_group_passing(passes, prefixes):
    assert choices(*passes) == prefixes


def test_the_reference_serves_only_until_the_run_has_a_success_of_its_own():
    assert choices(0, 0, 3, 3, 3, 3, reference=REFERENCE) == [4, 6, 4, 2, 0, 0]
    assert choices(0, 0, reference=REFERENCE, rule=Backplay(reference=False)) == [0, 0]
    failed, passed = ([replace(REFERENCE, id=1, step=1, passed=value)] for value in (False, True))
    needs = [Backplay().needs_reference(TaskHistory("task", 3, groups)) for groups in ([], [failed], [passed, failed])]
    assert needs == [False, True, False]


def test_an_episode_of_one_call_has_no_middle():
    assert choices(0, 0, reference=replace(REFERENCE, calls=1)) == [0, 0]


def test_a_prefix_that_is_the_whole_solution_is_tried_once():
    assert choices(0, 4, 0, 0, reference=replace(REFERENCE, calls=2)) == [1, 0, 0, 0]


def test_a_parent_that_no_longer_leads_where_it_did_is_dropped_but_not_for_a_small_difference():
    assert choices(1, 0, 0, missed_fork=True) == [4, 0, 0]
    assert choices(1, 0, 0, 0, 0, departed=True) == [4, 6, 7, 0, 0]
    assert choices(0, 0, 0, 0, 0, departed=True, reference=REFERENCE) == [4, 6, 7, 0, 0]
    assert choices(1, 2, 3, departed=True) == [4, 4, 2]
