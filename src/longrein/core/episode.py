"""The record of what happened: Calls, joined with a grade into an Episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from longrein.core.engine import Sample
from longrein.core.images import PromptImage
from longrein.core.task import Grade, Split
from longrein.core.timeline import Phase
from longrein.core.tokens import Tokens

Outcome = Literal["done", "max_calls", "max_turns", "context_full", "timeout", "out_of_memory", "agent_error", "void"]

Message = Mapping[str, Any]
"""A chat message in the form that transformers' chat templates take."""

UNPARSED = "unparsed_tool_call"
"""A key that marks a recorded reply which looks like a tool call, and reached the agent as text."""
AFTER_CALLS = "after_calls"
"""The key under which a simulated user's stored reply says how many of the policy's calls had been answered."""


@dataclass(frozen=True, eq=False)
class Call:
    """One model call. Training reads its tokens; its messages are for people."""

    prompt: Tokens
    reply: Sample
    temperature: float
    messages: Sequence[Message] = ()
    """The request's messages, then the reply."""
    tools: Sequence[Mapping[str, Any]] = ()
    times: tuple[float, float] = (0.0, 0.0)
    """When it was asked and answered. They are not stored."""
    cut: bool = False
    """Whether its reply ran out of tokens."""
    replayed: bool = False
    """Whether its reply is that of the episode's parent. It is then only context, with no loss and no staleness."""
    images: Sequence[PromptImage] = ()
    """The images among its prompt's tokens, in their order."""

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([self.prompt, self.reply.ids])


@dataclass(frozen=True)
class RefusedRequest:
    """A request that the gateway answered with an error of the client's."""

    after_calls: int
    """How many of the episode's calls had been answered."""
    route: str
    code: str
    cause: str
    body: str
    """Its start and its end."""


@dataclass(frozen=True)
class OtherCall:
    """A call of the agent to another model than the policy."""

    after_calls: int
    """How many of the policy's calls had been answered."""
    model: str
    kind: str
    """It is `chat` or `embeddings`."""
    messages: Sequence[Message]
    """The request's messages and then the reply, or a message for each text that was embedded."""


@dataclass(frozen=True)
class Parent:
    """The episode of the same task whose first calls another has replayed."""

    step: int | None
    """The step, the group and the sample are None for the reference solution, which is not stored."""
    group: int | None
    sample: int | None
    calls: int
    """How many calls come before the fork."""
    seed: int
    """The seed of the agent and the World, which all descendants of an episode share."""


@dataclass(frozen=True)
class Departure:
    """The first place at which an episode was not as its parent, up to the fork."""

    task: str
    sample: int
    call: int
    """The call's number counts from 0."""
    what: str
    was: str
    now: str


@dataclass(frozen=True)
class Episode:
    task: str
    split: Split
    step: int
    outcome: Outcome
    grade: Grade | None
    """None if the episode is void, or was played by hand."""
    calls: Sequence[Call]
    detail: str = ""
    """Why it is void, or what the agent said as it failed."""
    seconds: float = 0.0
    group: int = 0
    """The index of its group within the step."""
    sample: int = 0
    """Its index within the group."""
    trained: bool = False
    """Whether the filter kept it for the batch. It may still give no signal."""
    stderr: str = ""
    """The start and the end of the agent's standard error."""
    usage: Mapping[str, int] = field(default_factory=dict)
    """What its Worlds used, also those of void attempts."""
    phases: Sequence[Phase] = ()
    """The timeline of all its attempts. It is not stored."""
    refused: Sequence[RefusedRequest] = ()
    unanswered: Sequence[Message] = ()
    """The new messages of a last request that a limit left without a reply, such as the last command's output."""
    advantage: float | None = None
    """The mean over its calls, if it was in an RL batch."""
    no_signal: str = ""
    """Why a training episode added nothing to the gradient, if so."""
    user_replies: Sequence[Message] = ()
    """What the simulated user's model answered."""
    tool_errors: Sequence[str] = ()
    """The tracebacks of the tool calls that raised."""
    other_calls: Sequence[OtherCall] = ()
    parent: Parent | None = None
    departure: Departure | None = None

    @property
    def reward(self) -> float | None:
        """None if it is void, or its grading was skipped."""
        return self.grade.reward if self.grade and self.grade.verdict != "skipped" else None

    @property
    def own_calls(self) -> list[Call]:
        """The calls that were not replayed."""
        return [call for call in self.calls if not call.replayed]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.reply.ids) for call in self.own_calls)

    @property
    def missed_fork(self) -> bool:
        """Whether it is a branch that did not replay all of its prefix and then go on."""
        own = len(self.own_calls)
        return self.parent is not None and not (own and len(self.calls) - own == self.parent.calls)

    @property
    def unparsed_tool_calls(self) -> int:
        """How many of its replies looked like a tool call, and reached the agent as text."""
        return sum(UNPARSED in message for call in self.calls for message in call.messages[-1:])

    @property
    def is_grader_error(self) -> bool:
        return self.grade is not None and self.grade.verdict == "grader_error"

    @property
    def passed(self) -> bool:
        return self.grade is not None and self.grade.passed


Group = Sequence[Episode]
"""Episodes of one task, which are each other's baseline."""
