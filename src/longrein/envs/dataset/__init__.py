"""A dataset of prompts. What the agent returns is scored by judges, and by the reward functions of TRL or verl."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, PositiveInt

from longrein.core.auxiliary import Connect
from longrein.core.episode import Message
from longrein.core.errors import InputError
from longrein.core.images import Image, as_lines, images_in
from longrein.core.judge import Judge
from longrein.core.sandbox import Runtime
from longrein.core.settings import MayChange, Seconds, as_list
from longrein.core.transcript import Transcript
from longrein.core.world import Action, Broken, Environment, Grade, GroupGrader, Split, World
from longrein.envs.dataset.processes import RewardProcesses
from longrein.envs.dataset.references import actions_in
from longrein.envs.dataset.rewards import RUBRIC_FIELD, Reward, Rewards
from longrein.envs.dataset.task import PromptTask, answer_of
from longrein.envs.files import validate
from longrein.envs.loading import gather_tasks
from longrein.envs.row_images import with_images
from longrein.envs.rows import Row, Sources, as_chat, column_name, read_source

_IN_LATEX = re.compile(r"(?:\\[a-zA-Z]+|[}^_\\])\Z")
"""Braces after this are those of a formula, as in \\frac{a}{b}, unless they name a column."""


def _content(given: Any) -> str:
    parts = given if isinstance(given, list) else [given]
    parts = [part.get("image") or part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(part, str | Image) for part in parts):
        raise ValueError(f"expected a text, or a list of text and image parts, found {given!r:.40}")
    return as_lines(parts)


class _PromptMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_content)] = ""


class _ChatRow(BaseModel):
    prompt: list[_PromptMessage] = Field(min_length=1)


class Dataset(Environment[PromptTask]):
    kind: str = "dataset"
    train: Sources = ()
    """The rows to train on, each with a prompt: a JSON(L), CSV or Parquet file, hf:NAME:SPLIT, hf:NAME:CONFIG:SPLIT, or
    a list of these."""
    val: Sources = ()
    """The held-out rows, in the same forms."""
    prompt_column: str = "prompt"
    """The column that holds the prompt, as a text or as chat messages."""
    rewards: Annotated[tuple[Reward, ...], BeforeValidator(as_list), Field(min_length=1)]
    """A list of functions, as `file.py:name` or `{function}`, and of `{judge, rubric}`. The forms in braces may have a
    `weight` and a `name`. The reward is the weighted sum. An episode passes if the first that applies gives it 1."""
    reference: str | None = None
    """The column that holds a right reply, or a chat with the model's right tool calls and replies. It is for `check`
    and for the warm start."""
    reward_workers: MayChange[PositiveInt] = 8
    """The most processes for the reward functions. One starts with the job, and another whenever calls have to wait."""
    reward_timeout: MayChange[Seconds] = 600
    """The time limit for one call of a reward function, in seconds."""

    needs_sandbox: ClassVar[bool] = False
    needs_references: ClassVar[bool] = False

    def load(self, split: Split) -> Sequence[PromptTask | Broken]:
        sources = self.train if split == "train" else self.val
        return gather_tasks((task for source in sources for task in self._read(source)), split)

    def _read(self, source: str) -> Iterator[PromptTask | Broken]:
        """A row without an `id` gets one from its content, which stays the same when other rows come or go."""
        prompt = column_name(self.prompt_column)
        rows = read_source(source, [prompt])
        names = dict.fromkeys(name for row in rows for name in row.record if column_name(name) not in ("prompt", ""))
        self._check_rubrics(source, names)
        seen = Counter[str]()
        for row in rows:
            cells = {name: (as_chat(cell) or cell) if name == prompt else cell for name, cell in row.cells.items()}
            digest = hashlib.sha256(json.dumps(cells, sort_keys=True, default=str).encode()).hexdigest()[:10]
            seen[digest] += 1
            id = str(cells.get("id", digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"))
            columns = {name: row.record.get(name) for name in names}
            try:
                yield PromptTask(id, _messages(cells.get(prompt), row), isinstance(cells[prompt], str), columns)
            except InputError as error:
                yield Broken(id, str(error))

    def _check_rubrics(self, source: str, names: Collection[str]) -> None:
        """A judge would otherwise grade without what the rubric wants it to know."""
        known = {"prompt", *map(column_name, names)}
        for number, reward in enumerate(self.rewards):
            for field in RUBRIC_FIELD.finditer(reward.rubric or ""):
                if column_name(field[1]) not in known and not _IN_LATEX.search(field.string, 0, field.start()):
                    raise InputError(
                        f"env.rewards.{number}.rubric has {field[0]}, and the columns of {source} are "
                        f"{', '.join(sorted(known))}. For literal braces, write {{ {field[1]} }}"
                    )

    @asynccontextmanager
    async def group_grader(self, connect: Connect) -> AsyncIterator[GroupGrader[PromptTask]]:
        rewards = dict(enumerate(self.rewards))
        functions = {f"env.rewards.{n}.function": each.function for n, each in rewards.items() if each.function}
        processes = RewardProcesses(functions, self.reward_workers, self.reward_timeout)
        async with processes.running(), AsyncExitStack() as stack:
            judges = {
                number: await stack.enter_async_context(Judge.open(connect, each.judge, f"env.rewards.{number}.judge"))
                for number, each in rewards.items()
                if each.judge
            }
            yield Rewards(self.rewards, processes, judges, self.reference).grade

    @asynccontextmanager
    async def open(self, task: PromptTask, runtime: Runtime) -> AsyncIterator[World]:
        yield _DatasetWorld(task, self.reference)


class _DatasetWorld(World):
    def __init__(self, task: PromptTask, reference: str | None) -> None:
        self._task = task
        self._reference = reference
        self._result: str | None = None
        *earlier, last = task.messages
        if earlier and earlier[0]["role"] == "system":
            self.instructions = earlier.pop(0)["content"]
        self.earlier_messages = earlier
        self.opening = last["content"]

    async def respond(self, text: str) -> None:
        self._result = text

    async def reference(self) -> Sequence[Action] | None:
        cell = self._task.column(self._reference or "")
        return None if cell is None else list(actions_in(cell, str(self._reference)))

    async def grade(self) -> Grade:
        return Grade.later(answer_of(self._task, self._result, await self.transcript()))

    async def grade_untouched(self) -> Grade:
        return Grade.later(replace(answer_of(self._task, "", Transcript()), is_untouched=True))


def _messages(prompt: Any, row: Row) -> list[Message]:
    place = row.place
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise InputError(f"{place}: prompt: expected a text or a list of chat messages, found {prompt!r:.40}")
    if all(isinstance(message, dict) for message in prompt):
        prompt = with_images(prompt, row)
    messages = validate(_ChatRow, {"prompt": prompt}, place).prompt
    if any(images_in(message.content) for message in messages if message.role not in ("user", "tool")):
        raise InputError(f"{place}: prompt: only the messages of the user and of tools can have images")
    if messages[-1].role != "user":
        raise InputError(f"{place}: prompt: its last message must be the user's, and has the role {messages[-1].role}")
    return [{**message.model_dump(exclude_none=True), "content": message.content} for message in messages]
