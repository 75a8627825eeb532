"""A task as a job knows it."""

from dataclasses import dataclass

from longrein.core.world import Task


@dataclass(frozen=True)
class TaskRef(Task):
    """Every config is a mix of one or more parts. Its `id` is unique among them all."""

    part: str
    weight: float
    """Its part's."""
    task: Task
    """As its environment gave it."""
