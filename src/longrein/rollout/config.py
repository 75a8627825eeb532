"""The `rollout` and `validation` sections."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longrein.core.episode import Episode, Outcome
from longrein.core.settings import Settings, as_list
from longrein.core.world import Verdict


class Matcher(Settings):
    """Matches the episodes that have all the values that it gives."""

    outcome: Outcome | None = None
    verdict: Verdict | None = None
    passed: bool | None = None

    def matches(self, episode: Episode) -> bool:
        return (
            episode.grade is not None
            and self.outcome in (None, episode.outcome)
            and self.verdict in (None, episode.grade.verdict)
            and self.passed in (None, episode.grade.passed)
        )


class RolloutConfig(Settings):
    tasks_per_step: PositiveInt = 8
    group_size: PositiveInt = 8
    """Episodes of each task in a step."""
    concurrency: PositiveInt = 64
    """Episodes that run at once."""
    temperature: PositiveFloat = 1.0
    max_reply_tokens: PositiveInt = 1024
    max_context: PositiveInt | None = None
    """Tokens in a call, prompt and reply together. By default, and at most, the model's own context."""
    template_args: dict[str, Any] = {}
    """Variables for the model's chat template, such as `enable_thinking: false`."""
    retries: NonNegativeInt = 1
    """How often a void episode is played again."""
    ignore: Annotated[tuple[Matcher, ...], BeforeValidator(as_list)] = ()
    """Episodes that are stored, but stay out of training and of their group's baseline."""


class ValidationConfig(Settings):
    every: PositiveInt = 10
    """Steps between validations. There is also one before the first step and one after the last."""
    group_size: PositiveInt = 1
    temperature: NonNegativeFloat = 1.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    limit: PositiveInt | None = None
    """Play only the first so many tasks."""
