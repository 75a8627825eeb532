"""Tasks, and the Worlds in which they are played."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from pydantic import PositiveInt

from longrein.core.blame import ERRORS, graded, tool_error
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.images import Content, as_content, concatenated, parts_of, rewritten
from longrein.core.masking import mask
from longrein.core.sandbox import Runtime, Sandbox
from longrein.core.settings import LocalPath, OneOrMany, Settings
from longrein.core.task import REPLY, Action, Broken, Grade, Split, Task, Verdict
from longrein.core.transcript import READER, Transcript

if TYPE_CHECKING:
    from longrein.core.auxiliary import Connect

__all__ = ["REPLY", "Action", "Broken", "Environment", "Grade", "Preamble", "Split", "Task", "Tool", "Verdict", "World"]


@dataclass(frozen=True)
class Tool:
    """Something that an agent can do to its World."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema."""
    call: Callable[[Mapping[str, Any], float], Awaitable[str]]
    """Takes arguments and a time limit. The model is told of an exception. Cancelling stops the work.

    The function that is given may also return one of Pillow's images, or a list of texts and images.
    """
    is_shell: bool = False
    """Whether it only gives access to the sandbox, which an agent that runs inside has anyway."""

    def __post_init__(self) -> None:
        call = self.call

        async def giving_text(arguments: Mapping[str, Any], timeout: float) -> str:
            try:
                return rewritten(as_text(as_content(await call(arguments, timeout))), mask)
            except ERRORS as error:
                return tool_error(error, arguments)

        object.__setattr__(self, "call", giving_text)

    @property
    def schema(self) -> dict[str, Any]:
        """As Chat Completions takes it."""
        function = {"name": self.name, "description": self.description, "parameters": dict(self.parameters)}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Preamble:
    """What every model call of some tasks holds."""

    name: str
    instructions: str
    tools: Sequence[Mapping[str, Any]]


class NewConversation(Content):
    """From `World.respond`: the agent starts anew, with this text as its task."""

    def __new__(cls, task: Any = "") -> Self:
        return super().__new__(cls, parts_of(as_text(as_content(task))))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (as_text(self),)


class World(ABC):
    """What one episode acts on. It is used once."""

    opening: str
    """The user's first message. Like an answer of `respond`, it may be given as a list of texts and images."""
    instructions: str = ""
    """Standing rules, for the system prompt."""
    earlier_messages: Sequence[Message] | None = None
    """The messages before `opening`, if the task is a chat that is given whole. Without tools, `basic` then adds no
    system prompt of its own."""
    fields: Mapping[str, str] = {}
    """Texts that prompt templates may name, beside `task`."""
    tools: Sequence[Tool] = ()
    sandbox: Sandbox | None = None
    timeout: float | None = None
    """The task's own time limit for the agent."""
    out_of_turns = False
    """Whether `respond` ended the conversation at a limit."""
    usage: Mapping[str, int] = {}
    """What it has used so far, such as a simulated user's tokens."""
    user_replies: Sequence[Message] = ()
    """What its simulated user's model has answered. They are stored. In a replay or a branch, those to give again are
    set before `begin`."""

    async def begin(self, seed: int) -> None:
        """Called before the agent starts, for an `opening` that takes work."""
        return

    async def respond(self, text: str) -> str | None:
        """The user's answer to the agent's reply, or None to end the conversation."""
        return None

    async def reference(self) -> Sequence[Action] | None:
        """The reference solution, if there is one. Only a World in which no policy acts may be asked."""
        return None

    @abstractmethod
    async def grade(self) -> Grade:
        """Grade the World as it stands. A wrecked one scores 0; only what is not the policy's doing is a Fault."""

    async def transcript(self) -> Transcript:
        """For `grade`: the episode's messages, token counts and outcome. It is empty if no model played."""
        return await READER.get()()

    async def grade_untouched(self) -> Grade:
        """For `check`. A World that scores no work 0 without looking must look here."""
        return await graded(self.grade())


def as_text(value: Any) -> str:
    if isinstance(value, Content):
        return concatenated([value])
    return "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def fill(template: str, fields: Mapping[str, str]) -> str:
    """Replace each `{name}` that is known. Other braces stay, also those in what is put in."""
    pieces = enumerate(re.split(r"(\{\w+\})", template))
    return concatenated(as_text(fields.get(piece[1:-1], piece)) if place % 2 else piece for place, piece in pieces)


class TaskFilters(Settings):
    """The keys that every `env` section has, which choose among its tasks."""

    only: OneOrMany[str] = ()
    """Take only the tasks whose ids match one of these ids or globs."""
    exclude: OneOrMany[str] = ()
    """Leave out the tasks whose ids match one of these ids or globs."""
    limit: PositiveInt | None = None
    """Take only this many tasks from the start of each split, after the other filters."""
    check_report: LocalPath | None = None
    """The path of a report from `longrein check`. The tasks that it did not find sound are left out."""


TaskT = TypeVar("TaskT", bound=Task)
GroupGrader = Callable[[TaskT, Sequence[Any]], Awaitable[Sequence[Grade | Fault]]]
"""Takes a task, and the work that its episodes have handed in. A Fault in place of a grade makes that episode void."""


class Environment(TaskFilters, ABC, Generic[TaskT]):
    """The `env` section. It holds settings and no state, so it can be sent to another machine."""

    kind: str

    needs_sandbox: ClassVar[bool] = True
    needs_references: ClassVar[bool] = True
    """Whether `check` rejects a task that has no reference solution."""

    @abstractmethod
    def load(self, split: Split) -> Sequence[TaskT | Broken]:
        """Read a split's tasks, quickly. Empty if it is not configured; InputError if its source is bad."""

    @asynccontextmanager
    async def ready(self, connect: "Connect") -> AsyncIterator[Self]:
        """Reach the other models that it talks to. Gives the environment that opens the job's Worlds."""
        yield self

    @asynccontextmanager
    async def group_grader(self, connect: "Connect") -> AsyncIterator[GroupGrader[TaskT] | None]:
        """Start what grades a group's episodes together, if its Worlds give `Grade.later`."""
        yield None

    def preamble(self, task: TaskT) -> Preamble | None:
        """If it is known, a job can tell at its start that it does not fit the context."""
        return None

    def version_of(self, task: TaskT) -> str | None:
        """The release of the benchmark that the task is from, which its scores then name."""
        return None

    def payload(self, task: TaskT) -> Mapping[str, Any]:
        """What an app elsewhere is sent, beside the task's id."""
        return {}

    def task_in(self, payload: Mapping[str, Any]) -> TaskT | Broken | None:
        """The task, if the payload holds all of it."""
        return None

    async def prepare(self, task: TaskT, runtime: Runtime) -> None:
        """Do the slow work that a task needs once, such as building its image. Raises Fault if it cannot run."""

    def diagnose(self, task: TaskT) -> str:
        """For `check`, about a task that is not sound: what in its files may be the cause."""
        return ""

    def cheats(self, task: TaskT) -> Mapping[str, Sequence[Action]]:
        """For `check --cheats`: ways to be paid without doing the work, by name."""
        return {}

    @abstractmethod
    def open(self, task: TaskT, runtime: Runtime) -> AbstractAsyncContextManager[World]:
        """A fresh World. Raises Fault if it does not start."""
