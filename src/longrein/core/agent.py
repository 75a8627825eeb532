"""What an agent is to longrein: something that answers a user, given a World and a model's address."""

import json
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, StringConstraints, WrapValidator

from longrein.core.auxiliary import AgentModel
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.images import concatenated, images_in
from longrein.core.sandbox import MAX_OUTPUT, Output, Runtime
from longrein.core.settings import OneOrMany, Seconds, Settings, as_list
from longrein.core.validation import validated
from longrein.core.world import Action, Tool, World, fill

POLICY: Final = "policy"
"""Agents are told that the model has this name."""


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's model calls go. The secret is in the URL, so any API key works."""

    base_url: str
    model: str
    native_tools: bool
    """Whether the model's own chat template knows tools."""
    api_key: str = "longrein"
    context: int | None = None
    """The most tokens in a call, if that is known."""
    max_reply_tokens: int | None = None
    stderr: Output = field(default_factory=lambda: Output(MAX_OUTPUT), compare=False)
    """What is added here is stored with the episode, however that ends."""
    hosts: list[object] = field(default_factory=list, compare=False)
    """The sandboxes and processes that the agent adds as its own. Its clock runs at the slowest `pace` among them."""
    sees_images: bool = False
    """Whether the model is shown the images that it is sent."""

    def variables(self) -> dict[str, str]:
        """What the official clients read."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,  # LangChain and LiteLLM read this one.
            "OPENAI_API_KEY": self.api_key,
            "OPENAI_MODEL": self.model,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }


Conversation = Callable[[str], Awaitable[str]]
"""Takes the user's next message and gives the agent's reply."""


class ModelReply(str):
    """A reply that is the model's last message and nothing of the agent's own, so a grader may read it as sampled."""


class AgentError(Exception):
    """The agent gave up or crashed. The World is still graded."""


class AgentKilled(AgentError):
    """A signal ended the agent in its sandbox, where the policy's own commands can send one."""


def _has_task(template: str) -> str:
    if "{task}" not in template and "{problem_statement}" not in template:
        raise ValueError("must contain {task}, which stands for the task's text, or for swe {problem_statement}")
    return template


def _unshared(names: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    for name, count in Counter(name for choices in names.values() for name in set(choices)).items():
        if count > 1:
            raise ValueError(f"{name} is given to {count} tools, and can stand for only one")
    return names


def _named_as_asked(models: Any) -> Any:
    """An API's model has the name that the agent asks for, unless the config gives another."""
    if not isinstance(models, dict):
        return models
    in_apis = {name: each for name, each in models.items() if isinstance(each, dict) and each.get("base_url")}
    return models | {name: {"model": str(name), **each} for name, each in in_apis.items()}


def _policy_or_other(value: Any, _: Any) -> Any:
    if isinstance(value, dict):
        return validated(AgentModel, value)
    if value != POLICY and not isinstance(value, AgentModel):
        raise ValueError("expected `policy`, or another model such as {kind: openai, base_url: URL}")
    return POLICY if value == POLICY else value


PolicyOrOther = Annotated[Literal["policy"] | AgentModel, WrapValidator(_policy_or_other)]
ToolName = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]
Choices = Annotated[tuple[ToolName, ...], BeforeValidator(as_list), Field(min_length=1)]


class Prompt(Settings):
    system: str | None = None
    """Replaces the agent's own system prompt."""
    user: Annotated[str, AfterValidator(_has_task)] = "{task}"
    """The first user message."""


class Agent(Settings, ABC):
    """The `agent` section. It holds no episode's state, and knows nothing of tokens or training."""

    kind: str
    max_calls: PositiveInt = 100
    """The most model calls in an episode, including those of subagents. The gateway enforces it."""
    models: Annotated[dict[str, PolicyOrOther], BeforeValidator(_named_as_asked)] = {}
    """Who answers under each model name that the agent asks for: `policy`, which is trained on those calls, or another
    model, such as `{kind: openai, base_url: URL}`. An agent that asks for only one name needs no entry."""
    timeout: Seconds | None = None
    """The agent's time limit for an episode, in seconds. Its set-up and its waits for the model or a CPU do not count.
    The default is the task's own limit, or else 1800."""
    command_timeout: Seconds = 300
    """The time limit for one tool call, in seconds."""
    tools: OneOrMany[str] = ()
    """The tools to offer the model, under the agent's names for them. The default is all of them."""
    prompts: Annotated[tuple[Prompt, ...], BeforeValidator(as_list), Field(min_length=1)] = (Prompt(),)
    """Prompt templates: a list of `{system, user}`, of which each episode gets one. `system` replaces the agent's own
    system prompt. `user` is the first message, and must contain `{task}`."""
    rename_tools: Annotated[dict[ToolName, Choices], AfterValidator(_unshared)] = {}
    """Maps a tool's name to the name that the model sees, or to a list from which each episode gets one."""
    vary: Literal["per_task", "random"] = "per_task"
    """Whether a task always gets the same prompt and tool names (`per_task`), or each episode draws (`random`)."""

    needs_sandbox: ClassVar[bool] = True
    """Whether it may start one, where the World has none."""
    is_users_own: ClassVar[bool] = False
    """Whether it is a user's own program, which may have its own tools and ask several models."""
    takes_earlier_messages: ClassVar[bool] = False
    """Whether it starts from a World's `earlier_messages` by itself. If not, they are quoted in its first message."""
    takes_images: ClassVar[bool] = False
    """Whether it shows the model the images in a user's message. If not, such a message makes its episode void."""

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        """Do what a job needs once, such as installing. Gives the agent that plays the job's episodes."""
        yield self

    @abstractmethod
    def open(self, world: World, endpoint: Endpoint) -> AbstractAsyncContextManager[Conversation]:
        """Start the agent for one episode. Leaving the context stops it."""

    def sandbox_mounts(self) -> Mapping[str, Path]:
        """What the sandboxes of its Worlds get as `Blueprint.mounts`, such as the agent's own installation."""
        return {}

    def translate(self, action: Action) -> Action:
        """A step of a reference solution, in this agent's tools."""
        return action

    def translate_all(self, reference: Sequence[Action]) -> list[Action]:
        """A whole reference solution in this agent's tools, with whatever else the agent needs to end."""
        return [self.translate(action) for action in reference]

    def variant(self, task: str, seed: int) -> Self:
        """Return this agent as one episode uses it, with a single prompt and a single name for each tool."""
        draw = random.Random(task if self.vary == "per_task" else seed).choice
        prompt, names = draw(self.prompts), {tool: (draw(names),) for tool, names in self.rename_tools.items()}
        return self.model_copy(update={"prompts": (prompt,), "rename_tools": names})

    @property
    def tool_names(self) -> Mapping[str, str]:
        return {tool: names[0] for tool, names in self.rename_tools.items()}

    def first_message(self, world: World) -> str:
        if "{task}" not in (template := self.prompts[0].user) and "problem_statement" not in world.fields:
            raise Fault("agent.prompts: this environment has no {problem_statement}; take {task}")
        message = fill(template, {**world.fields, "task": world.opening})
        earlier = world.earlier_messages or ()
        self.check_images(message, *(each["content"] for each in earlier))
        return message if self.takes_earlier_messages else concatenated([quoted(earlier), message])

    def check_images(self, *texts: str) -> None:
        """An agent that was given only a message's text would be trained on a task that it cannot see."""
        if images_in(*texts) and not self.takes_images:
            raise Fault(f"the user's message has an image, which the agent {self.kind} cannot take; basic can")

    def system_prompt(self, world: World, own: str = "") -> str:
        """The config's system prompt, or else the agent's own, and then the World's standing rules."""
        system = self.prompts[0].system
        return "\n\n".join(filter(None, [own if system is None else fill(system, world.fields), world.instructions]))


def quoted(messages: Sequence[Message]) -> str:
    """Write earlier turns as the start of a message, for an agent that takes only a text."""
    lines = []
    for message in messages:
        calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
        lines.append(" ".join(filter(None, [f"{message['role']}:", message["content"], *calls])))
    return "\n".join(["The conversation so far:", *lines, "", "The user now says:", ""]) if lines else ""


def pick_tools(tools: Sequence[Tool], names: Sequence[str]) -> list[Tool]:
    """The tools of these names, or all of them."""
    offered = {tool.name: tool for tool in tools}
    if missing := [name for name in names if name not in offered]:
        raise Fault(f"agent.tools: the task has no tool {missing[0]!r}; it has {', '.join(offered) or 'none'}")
    return [offered[name] for name in names or offered]
