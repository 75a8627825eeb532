"""The keys of the `env` section that choose among tasks by their ids."""

import logging
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from longrein.core.settings import LocalPath, Settings, as_list
from longrein.core.world import Split

log = logging.getLogger(__name__)

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Selection(Settings):
    only: Names = ()
    """Take only the tasks whose ids match one of these ids or globs."""
    exclude: Names = ()
    """Leave out the tasks whose ids match one of these ids or globs."""
    limit: PositiveInt | None = None
    """Of the tasks that the other filters leave, take the first so many of each split."""
    check_report: LocalPath | None = None
    """A report of `longrein check`. The tasks that it did not find sound are left out."""

    def select(self, ids: Collection[str], split: Split) -> set[str]:
        """The ids that `only` and `exclude` leave."""
        chosen = set() if self.only else set(ids)
        for pattern in self.only:
            if not (found := _matches(pattern, ids)):
                log.warning("env.only: %r matches no task of env.%s", pattern, split)
            chosen |= found
        return chosen.difference(*(_matches(pattern, ids) for pattern in self.exclude))


def _matches(pattern: str, ids: Collection[str]) -> set[str]:
    return {pattern} if pattern in ids else {name for name in ids if fnmatchcase(name, pattern)}
