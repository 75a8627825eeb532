"""The `rollout` and `validation` sections."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from longrein.core.episode import Episode, Outcome
from longrein.core.settings import Kind, MayChange, OneOrMany, Seconds, Settings, Url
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


class RunnerConfig(Settings):
    """Where episodes are played. All keys but `kind` and `grace` are for `agentcore`."""

    kind: MayChange[Kind] = "local"
    """`local` is this machine, `ray` the nodes of a Ray cluster, and `agentcore` an app."""
    url: MayChange[Url | None] = None
    """An app that runs outside AgentCore."""
    arn: MayChange[Annotated[str, Field(pattern=r"^arn:[\w-]+:bedrock-agentcore:[\w-]+:")] | None] = None
    """A deployed app."""
    bucket: MayChange[str | None] = None
    """The app writes its results to BUCKET/EXPERIMENT/, where they stay."""
    experiment: str | None = None
    """The first part of the results' keys. By default the run folder's name."""
    region: MayChange[str | None] = None
    """By default the ARN's, or boto3's."""
    rate: MayChange[PositiveFloat] = 25
    """Sessions started and stopped in a second. Throttled calls are sent again."""
    poll: MayChange[Seconds] = 3
    """The longest pause between looks at S3."""
    grace: MayChange[Seconds] = 300
    """The time that an app has to give its result, once it has met a limit; or that Ray has to get a node back."""
    require: OneOrMany[str] = ()
    """Fields without which a result counts as a failure of the app."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind == "agentcore" and not (self.bucket and bool(self.url) != bool(self.arn)):
            raise ValueError("kind agentcore needs a bucket, and either a url or an arn")
        if (self.url or self.arn) and "kind" not in self.model_fields_set:
            raise ValueError("with a url or an arn, `kind: agentcore` must be given")
        return self


class RolloutConfig(Settings):
    tasks_per_step: PositiveInt = 8
    """Each epoch takes every task once, in an order of its own."""
    group_size: PositiveInt = 8
    """Episodes of each task in a step."""
    concurrency: MayChange[PositiveInt] = 64
    """Episodes that run at once."""
    max_staleness: NonNegativeInt = 0
    """How many steps the sampler may run ahead of the learner."""
    replacements: NonNegativeInt = 0
    """How often a group whose rewards are all equal is replaced by one of another task."""
    temperature: PositiveFloat = 1.0
    """For training episodes. The agent's own is ignored."""
    max_reply_tokens: PositiveInt = 1024
    """The most in one reply."""
    max_context: PositiveInt | None = None
    """Tokens in a call, prompt and reply together. By default, and at most, the model's own context."""
    template_args: dict[str, Any] = {}
    """Variables for the model's chat template, such as `enable_thinking: false`."""
    retries: NonNegativeInt = 1
    """How often a void episode is played again."""
    ignore: OneOrMany[Matcher] = ()
    """Episodes that are stored, but stay out of training and of their group's baseline: matchers such as `{outcome:
    max_calls, passed: true}` or `{verdict: test_timeout}`."""
    runner: Annotated[RunnerConfig, BeforeValidator(lambda value: {} if value is None else value)] = RunnerConfig()
    """Where episodes are played. All keys but `kind` and `grace` are for AgentCore."""


class ValidationConfig(Settings):
    every: PositiveInt = 10
    """Steps between validations. There is also one before the first step and one after the last."""
    group_size: PositiveInt = 1
    """Episodes of each held-out task."""
    temperature: NonNegativeFloat = 1.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much of the mass."""
    limit: PositiveInt | None = None
    """Play only the first so many tasks."""
