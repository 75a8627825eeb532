"""The keys that every `env` section has, which choose among its tasks."""

import fnmatch
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable

from pydantic import PositiveInt

from longrein.core.settings import LocalPath, OneOrMany, Settings

Names = OneOrMany[str]


class TaskFilters(Settings):
    only: Names = ()
    """Take only the tasks whose ids match one of these ids or globs."""
    exclude: Names = ()
    """Leave out the tasks whose ids match one of these ids or globs."""
    limit: PositiveInt | None = None
    """Take only this many tasks from the start of each split, after the other filters."""
    check_report: LocalPath | None = None
    """The path of a report from `longrein check`. The tasks that it did not find sound are left out."""


def matches(patterns: Iterable[str], ids: Collection[str]) -> dict[str, list[str]]:
    """The ids that each id or glob matches. A glob is tried only on those that begin as it does."""
    known, in_order = set(ids), sorted(ids)

    def of(pattern: str) -> list[str]:
        if pattern in known:
            return [pattern]
        if (prefix := re.split(r"[*?\[]", pattern)[0]) == pattern:
            return []
        near = in_order[bisect_left(in_order, prefix) : bisect_left(in_order, f"{prefix}\U0010ffff")]
        return near and list(filter(re.compile(fnmatch.translate(pattern)).match, near))

    return {pattern: of(pattern) for pattern in patterns}
