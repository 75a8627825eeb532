"""The built-in branching rules, which choose the prefix that a task's next group starts from."""

from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from longrein.core.algorithm import Branch, PlayedEpisode, Prefix, TaskHistory

_TOO_HARD, _TOO_EASY = 0.25, 0.5
"""The shares of a group that pass, up to which a task is made easier, and above which a branch is made harder."""
_STRIDE = 0.25
"""A prefix grows or shrinks by this share of its parent's calls."""


class NoBranch(Branch):
    """Every episode starts from the beginning."""

    kind: str = "none"

    def prefix(self, history: TaskHistory) -> Prefix | None:
        return None


class Backplay(Branch):
    """Backplay (Resnick et al., arXiv:1807.06919), which keeps a task where about half of a group passes.

    A task that is too hard starts from a prefix of a success, which shrinks as its groups pass. One that is too easy
    starts from a prefix of a failure.
    """

    kind: str = "backplay"
    reference: bool = True
    """Whether a task that the run has never passed starts from a prefix of its reference solution."""

    def needs_reference(self, history: TaskHistory) -> bool:
        return self.reference and bool(history.groups) and not _latest(history, passed=True)

    def prefix(self, history: TaskHistory) -> Prefix | None:
        if not history.groups:
            return None
        last = history.groups[-1]
        fork, share = last[0].parent, fmean(episode.passed for episode in last)
        if not fork and _TOO_HARD < share < 1:
            return None
        of_success = _is_of_success(last, history) if fork else share < 1
        if not (parent := _latest(history, passed=of_success)):
            return None

        calls = parent.calls // 2
        if fork:
            easier = (share <= _TOO_HARD) - (share > _TOO_EASY)
            calls = fork.calls + (easier if of_success else -easier) * max(1, round(parent.calls * _STRIDE))
            if not of_success and easier < 0 and fork.calls >= parent.calls - 1:  # It now avoids that failure.
                return None
        limits = [parent.calls, *(_mastered(history) if of_success else ())]
        return Prefix(parent, max(0, min(calls, min(limits) - 1)))


def _mastered(history: TaskHistory) -> list[int]:
    """The prefixes of successes from which a whole group has passed. Going back to one would teach nothing."""
    passed = (group for group in history.groups if all(episode.passed for episode in group))
    return [fork.calls for group in passed if (fork := group[0].parent) and _is_of_success(group, history)]


def _is_of_success(group: Sequence[PlayedEpisode], history: TaskHistory) -> bool:
    parent = history.parent_of(group)
    return parent is None or parent.passed


def _latest(history: TaskHistory, *, passed: bool) -> PlayedEpisode | None:
    """The latest success or failure that has a middle, and still leads where it did. The reference comes last."""
    dropped = {history.parent_of(group) for group in history.groups if _leads_elsewhere(group, history)}
    candidates = chain(*reversed(history.groups), filter(None, [history.reference]))
    return next((each for each in candidates if each.passed == passed and each.calls > 1 and each not in dropped), None)


def _leads_elsewhere(group: Sequence[PlayedEpisode], history: TaskHistory) -> bool:
    """Whether most missed the fork, or all departed and ended otherwise though only the parent's last call was left."""
    if not (fork := group[0].parent) or not (parent := history.parent_of(group)):
        return False
    ended_otherwise = all(episode.departed and episode.passed != parent.passed for episode in group)
    return fmean(episode.missed_fork for episode in group) > 0.5 or (ended_otherwise and fork.calls == parent.calls - 1)
