"""The tasks of all parts of a mix. A config without `mix` is its own only part, whose name is empty."""

from collections.abc import Mapping, Sequence

from longrein.config.schema import Config
from longrein.core.episode import Group
from longrein.core.errors import InputError
from longrein.core.world import Split
from longrein.rollout.task_ref import TaskRef
from longrein.tasks.loading import load_tasks


def load_mix(config: Config, split: Split, limit: int | None = None) -> list[TaskRef]:
    """The usable tasks of a split, and at most `limit` of each part."""
    tasks, weights = [], {part.name: part.weight for part in config.mix}
    for name, part in config.parts().items():
        try:
            loaded = load_tasks(part.env, split)[:limit]
        except InputError as error:
            raise InputError(f"mix: {name}: {error}" if name else str(error)) from None
        tasks += [TaskRef(full_id(name, task.id), name, weights.get(name, 1), task) for task in loaded]
    return tasks


def full_id(part: str, id: str) -> str:
    return f"{part}/{id}" if part else id


def check_parts_have_tasks(config: Config, tasks: Sequence[TaskRef]) -> None:
    """The other parts would silently take the share of an empty one."""
    present = {task.part for task in tasks}
    for part in (part for part in config.mix if part.weight and part.name not in present):
        raise InputError(f"mix: {part.name} has no task to train on; to only validate on it, give it `weight: 0`")


def by_part(config: Config, groups: Sequence[Group]) -> Mapping[str, list[Group]]:
    parts = {part.name: [g for g in groups if g[0].task.partition("/")[0] == part.name] for part in config.mix}
    return {name: members for name, members in parts.items() if members}
