"""Several jobs for one policy. Without `mix`, a config is its own only part, and its tasks stay as they are."""

from collections.abc import Mapping, Sequence

from longrein.config.schema import Config
from longrein.core.episode import Group
from longrein.core.errors import InputError
from longrein.core.world import Split, Task
from longrein.tasks.loading import load_tasks
from longrein.tasks.order import TaskRef


def load_mix(config: Config, split: Split, limit: int | None = None) -> list[Task]:
    """The usable tasks of a split, and at most `limit` of each part."""
    if not config.mix:
        return load_tasks(config.env, split)[:limit]
    tasks: list[Task] = []
    for part in config.mix:
        try:
            own = load_tasks(part.env, split)[:limit]
        except InputError as error:
            raise InputError(f"mix: {part.name}: {error}") from None
        tasks += [TaskRef(f"{part.name}/{task.id}", part.name, part.weight, task) for task in own]
    return tasks


def check_parts_have_tasks(config: Config, tasks: Sequence[Task]) -> None:
    """The others would silently take its share."""
    present = {task.part for task in tasks if isinstance(task, TaskRef)}
    for part in (part for part in config.mix if part.weight and part.name not in present):
        raise InputError(f"mix: {part.name} has no task to train on; to only validate on it, give it `weight: 0`")


def by_part(config: Config, groups: Sequence[Group]) -> Mapping[str, list[Group]]:
    parts = {part.name: [g for g in groups if g[0].task.partition("/")[0] == part.name] for part in config.mix}
    return {name: own for name, own in parts.items() if own}
