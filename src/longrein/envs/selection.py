"""Applying `env.only`, `env.exclude` and `env.limit` to an environment's tasks."""

import inspect
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from longrein.core.checks import checked_tasks
from longrein.core.errors import InputError
from longrein.core.filters import Names, TaskFilters, matches
from longrein.core.world import Broken, Environment, Split, Task

__all__ = ["Names", "Selection", "filters_of", "first_few", "load_selected"]

log = logging.getLogger(__name__)

_MAX_NAMES = 5
TaskT = TypeVar("TaskT", bound=Task | Broken)


class Selection(TaskFilters):
    """For an environment whose `load` applies the filters itself, so that it reads only the tasks that it takes."""

    def select(self, tasks: Iterable[TaskT], split: Split) -> Iterator[TaskT]:
        """Yield the tasks that `only` and `exclude` leave, each once. An error in reading them names the split."""
        try:
            found = list(tasks)
            chosen = _select(self, {task.id for task in found}, split) if found else set()
            yield from (task for task in _without_repeats(found) if task.id in chosen)
        except InputError as error:
            raise InputError(f"env.{split}: {error}") from None


def load_selected(env: Environment[Any], split: Split) -> list[Task | Broken]:
    """Load a split's tasks, check them, and apply the filters, whatever the environment's kind."""
    tasks = checked_tasks(env.load(split), f"env.kind: {env.kind}: load({split!r})")
    if isinstance(env, Selection) or not tasks:
        return tasks
    filters = filters_of(env)
    chosen = _select(filters, {str(task.id) for task in tasks}, split)
    return [task for task in tasks if str(task.id) in chosen][: filters.limit]


def filters_of(env: Environment[Any]) -> TaskFilters:
    """A key that the environment's own class declares has that class's meaning, and is left to it."""
    own = {name for cls in type(env).__mro__ if cls is not TaskFilters for name in inspect.get_annotations(cls)}
    names = TaskFilters.model_fields.keys() - (() if isinstance(env, Selection) else own)
    return TaskFilters(**{name: getattr(env, name) for name in names})


def first_few(names: Sequence[str]) -> str:
    """List the first few names for a message, and count the rest."""
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else "")


def _select(filters: TaskFilters, ids: Collection[str], split: Split) -> set[str]:
    only = matches(filters.only, ids)
    if unmatched := [repr(pattern) for pattern, found in only.items() if not found]:
        log.warning(
            "env.only: %s %s no task of env.%s", first_few(unmatched), "match" if unmatched[1:] else "matches", split
        )
    return set(chain(*only.values()) if only else ids).difference(*matches(filters.exclude, ids).values())


def _without_repeats(tasks: Sequence[TaskT]) -> Iterator[TaskT]:
    """Records and reports know a task by its id alone, so two different tasks cannot share one."""
    seen: dict[str, TaskT] = {}
    for task in tasks:
        if isinstance(task, Broken) or (first := seen.setdefault(task.id, task)) is task:
            yield task
        elif first == task:
            log.warning("The task %s is listed more than once, and is taken once.", task.id)
        else:
            places = " and ".join(getattr(each, "place", "a list") for each in (first, task))
            raise InputError(f"two different tasks have the id {task.id}: {places}; give each an id of its own")
