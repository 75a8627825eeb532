"""A task as a job knows it."""

from dataclasses import dataclass

from longrein.core.world import Task


@dataclass(frozen=True)
class TaskRef(Task):
    """A task with the part of the mix that it belongs to. Its `id` is unique among all parts."""

    part: str
    weight: float
    """The weight of its part."""
    task: Task
    """The task as its environment loaded it."""
