"""The `rollout` and `validation` sections."""

from typing import Annotated, Any

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from longrein.core.settings import MayChange, Settings, Share
from longrein.rollout.runner import RUNNERS, Local, RunnerConfig


class RolloutConfig(Settings):
    tasks_per_step: PositiveInt = 8
    """The batch size, in tasks (prompts). `algorithm.selector` chooses them."""
    group_size: PositiveInt = 8
    """GRPO's group size: the number of episodes that are sampled for each task in a step."""
    concurrency: MayChange[PositiveInt] = 64
    """The most episodes that run at the same time."""
    max_staleness: NonNegativeInt = 0
    """Asynchronous rollout: how many steps rollouts may run ahead of the learner. 0 is synchronous training."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of training episodes. A temperature that the agent asks for is ignored."""
    max_reply_tokens: PositiveInt = 1024
    """The maximum response length of one model call, in tokens."""
    max_context: PositiveInt | None = None
    """The most tokens in one call, prompt and reply together. The model's context is the default and the limit."""
    template_args: dict[str, Any] = {}
    """Keyword arguments for the model's chat template, such as `enable_thinking: false`."""
    processor_args: dict[str, Any] = {}
    """Keyword arguments for the model's image processor, such as `do_image_splitting: false`."""
    tool_format: str | dict[str, Any] = "auto"
    """How the model's tool calls and reasoning are parsed: the name of a format, such as `hermes`, or a response
    template of transformers. `auto` takes the format that reads a call as the model's chat template writes it."""
    retries: NonNegativeInt = 1
    """How many times a void episode, which failed through no fault of the policy, is played again."""
    runner: MayChange[Annotated[RunnerConfig, RUNNERS]] = Local()
    """The runner decides where episodes are played."""

    @property
    def is_reproducible(self) -> bool:
        """Whether episodes are played one at a time, so that no timing need change a result."""
        return self.concurrency == 1 and not self.max_staleness


class ValidationConfig(Settings):
    every: PositiveInt = 10
    """The number of steps between validations. There is also one before the first step and one after the last."""
    group_size: PositiveInt = 1
    """The number of episodes for each held-out task. It is the k of pass@k."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature of validation episodes. 0 is greedy decoding."""
    top_p: Share = 1.0
    """Nucleus sampling: draw from the likeliest tokens whose probabilities add up to this."""
    limit: PositiveInt | None = None
    """Validate on only this many tasks, taken from the start. The default is all of them."""
