"""What the first steps of a run with `learner.warm_start` have of their own: a teacher, and its tasks."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace

from longrein.core.chat import Responder
from longrein.core.errors import InputError
from longrein.core.filters import matches
from longrein.core.line import Switchboard
from longrein.core.world import Task
from longrein.jobs.config import Config
from longrein.jobs.stage import Policy, training_round
from longrein.rollout.order import Mixed, tasks_of_step
from longrein.rollout.scheduler import Round


def open_teacher(config: Config, start: int) -> AbstractAsyncContextManager[Responder | None]:
    """None if the run has no warm start, or is past it."""
    warm = config.learner.warm_start
    return warm.engine.open() if warm and start < warm.steps else nullcontext()


def taught_by(teacher: Responder, policy: Policy) -> Switchboard:
    from longrein.gateway.responder import Demonstrating  # imports transformers

    return policy.gateway.answered_by(Demonstrating(policy.template, teacher, policy.model.context))


def tasks_to_show(config: Config, tasks: Sequence[Task]) -> list[Task]:
    """Raises InputError if there is none."""
    only = config.learner.warm_start.only if config.learner.warm_start else ()
    tasks = [task for task in tasks if not isinstance(task, Mixed) or task.weight]
    wanted = set[str]().union(*matches(only, [str(task.id) for task in tasks]).values())
    shown = [task for task in tasks if not only or str(task.id) in wanted]
    if not shown:
        raise InputError("learner.warm_start.only: it matches no task of env.train that can run")
    return shown


def warm_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    assert config.learner.warm_start
    taken = tasks_of_step(tasks_to_show(config, tasks), config.seed, step, config.rollout.tasks_per_step)
    return replace(training_round(config, step, taken), group_size=config.learner.warm_start.group_size)
