"""What the first steps of a run with `learner.warm_start` have of their own: a teacher, and its tasks."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace

from longrein.config.schema import Config
from longrein.core.chat import Responder
from longrein.core.errors import InputError
from longrein.core.filters import matches
from longrein.core.session import SessionFactory
from longrein.inference.policy import Policy
from longrein.rollout.scheduler import Round
from longrein.rollout.task_ref import TaskRef
from longrein.tasks.order import tasks_of_step
from longrein.tasks.rounds import training_round


def open_teacher(config: Config, start: int) -> AbstractAsyncContextManager[Responder | None]:
    """None if the run has no warm start, or is past it."""
    warm = config.learner.warm_start
    return warm.engine.open() if warm and start < warm.steps else nullcontext()


def teacher_sessions(teacher: Responder, policy: Policy) -> SessionFactory:
    from longrein.gateway.responder import DemonstrationResponder  # imports transformers

    return policy.gateway.answered_by(DemonstrationResponder(policy.template, teacher, policy.model.context))


def warm_start_tasks(config: Config, tasks: Sequence[TaskRef]) -> list[TaskRef]:
    """Raises InputError if there is none."""
    only = config.learner.warm_start.only if config.learner.warm_start else ()
    tasks = [task for task in tasks if task.weight]
    wanted = set[str]().union(*matches(only, [str(task.id) for task in tasks]).values())
    shown = [task for task in tasks if not only or str(task.id) in wanted]
    if not shown:
        raise InputError("learner.warm_start.only: it matches no task of env.train that can run")
    return shown


def sft_round(config: Config, step: int, tasks: Sequence[TaskRef]) -> Round:
    assert config.learner.warm_start
    taken = tasks_of_step(warm_start_tasks(config, tasks), config.seed, step, config.rollout.tasks_per_step)
    return replace(training_round(config, step, taken), group_size=config.learner.warm_start.group_size)
