"""The episodes to play for a training step, and for a validation."""

from collections.abc import Sequence

from longrein.config.schema import Config
from longrein.core.chat import Rules
from longrein.rollout.scheduler import Round
from longrein.rollout.task_ref import TaskRef


def training_round(config: Config, step: int, tasks: Sequence[TaskRef]) -> Round:
    rollout = config.rollout
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens)
    return Round("train", step, tasks, rollout.group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[TaskRef]) -> Round:
    val = config.validation
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, top_p=val.top_p)
    return Round("val", step, tasks, val.group_size, rules)
