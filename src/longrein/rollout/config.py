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

from longrein.core.algorithm import Matcher
from longrein.core.settings import Kind, MayChange, OneOrMany, Seconds, Settings, Share, Url


class RunnerConfig(Settings):
    """The `rollout.runner` section."""

    kind: MayChange[Kind] = "local"
    """`local` is this machine, `ray` is a Ray cluster, `agentcore` is an app, and `file.py:Class` is your own."""
    url: MayChange[Url | None] = None
    """The URL of an app that follows AgentCore's contract but runs outside it, such as `longrein worker`."""
    arn: MayChange[Annotated[str, Field(pattern=r"^arn:[\w-]+:bedrock-agentcore:[\w-]+:")] | None] = None
    """The ARN of an app that is deployed on AgentCore."""
    bucket: MayChange[str | None] = None
    """The S3 bucket for the app's results. They are written under BUCKET/EXPERIMENT/, and stay there."""
    experiment: str | None = None
    """The prefix of the results' keys in S3. The default is the run folder's name."""
    region: MayChange[str | None] = None
    """The AWS region. The default is that of the ARN, or else boto3's."""
    rate: MayChange[PositiveFloat] = 25
    """The most AgentCore sessions that are started or stopped per second. Throttled requests are retried."""
    poll: MayChange[Seconds] = 3
    """The longest pause between two polls of S3 for a result, in seconds."""
    grace: MayChange[Seconds] = 300
    """The seconds to wait for an app's result after its episode reaches a limit, or for a Ray node to return."""
    require: OneOrMany[str] = ()
    """The fields that an app's result must have. A result without one counts as a failure of the app."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind == "agentcore" and not (self.bucket and bool(self.url) != bool(self.arn)):
            raise ValueError("kind agentcore needs a bucket, and either a url or an arn")
        if (self.url or self.arn) and "kind" not in self.model_fields_set:
            raise ValueError("with a url or an arn, `kind: agentcore` must be given")
        return self


class RolloutConfig(Settings):
    tasks_per_step: PositiveInt = 8
    """The batch size, in tasks (prompts). `algorithm.selector` chooses them."""
    group_size: PositiveInt = 8
    """GRPO's group size: the number of episodes that are sampled for each task in a step."""
    concurrency: MayChange[PositiveInt] = 64
    """The most episodes that run at the same time."""
    max_staleness: NonNegativeInt = 0
    """Asynchronous rollout: how many steps rollouts may run ahead of the learner. 0 is synchronous training."""
    replacements: NonNegativeInt = 0
    """An alias of `algorithm.filter.replacements`."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of training episodes. A temperature that the agent asks for is ignored."""
    max_reply_tokens: PositiveInt = 1024
    """The maximum response length of one model call, in tokens."""
    max_context: PositiveInt | None = None
    """The most tokens in one call, prompt and reply together. The model's context is the default and the limit."""
    template_args: dict[str, Any] = {}
    """Keyword arguments for the model's chat template, such as `enable_thinking: false`."""
    tool_format: str | dict[str, Any] = "auto"
    """How the model's tool calls and reasoning are parsed: the name of a format, such as `hermes`, or a response
    template of transformers. `auto` takes the format that reads a call as the model's chat template writes it."""
    retries: NonNegativeInt = 1
    """How many times a void episode, which failed through no fault of the policy, is played again."""
    ignore: OneOrMany[Matcher] = ()
    """An alias of `algorithm.filter.ignore`."""
    runner: Annotated[RunnerConfig, BeforeValidator(lambda value: {} if value is None else value)] = RunnerConfig()
    """The runner decides where episodes are played. All its keys except `kind` and `grace` are for AgentCore."""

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
