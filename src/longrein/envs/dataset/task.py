"""A row of a dataset, and what an agent has answered to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longrein.core.agent import ModelReply
from longrein.core.episode import Message
from longrein.core.transcript import Transcript
from longrein.core.world import Task, as_text
from longrein.envs.rows import column_name


@dataclass(frozen=True)
class PromptTask(Task):
    messages: Sequence[Message]
    """The messages end with one of the user's."""
    is_text: bool
    """Whether the row's prompt is a text, and so TRL would pass texts to a reward function."""
    columns: Mapping[str, Any]
    """The row's other values. A column that only other rows have is None."""

    @property
    def statement(self) -> str:
        return as_text(self.messages[-1]["content"])

    def column(self, name: str, default: Any = None) -> Any:
        """A heading such as "Right Answer" also stands for right_answer."""
        alike = (value for heading, value in self.columns.items() if column_name(heading) == column_name(name))
        return self.columns[name] if name in self.columns else next(alike, default)


@dataclass(frozen=True)
class Answer:
    """An episode's work, as the rewards get it."""

    result: str | None
    """What the agent has returned, if it came to that."""
    text: str
    """The completion as a text."""
    messages: Sequence[Message]
    """The completion as chat messages."""
    conversation: Sequence[Message]
    """What a judge reads."""
    transcript: Transcript
    is_untouched: bool = False
    """Whether `check` wants to know what the rewards themselves make of an empty reply."""


def answer_of(task: PromptTask, result: str | None, transcript: Transcript) -> Answer:
    """An agent's own result is graded as it is. The model's reply comes in the form that TRL would give it."""
    turns = _turns(task, transcript)
    if isinstance(result, ModelReply):
        *before, reply = turns
        is_raw = transcript.reply_text is not None and "tool_calls" not in reply
        text = str(transcript.reply_text if is_raw else reply["content"])
        if transcript.is_parsed and reply.get("reasoning_content"):  # Response templates use either name.
            reply = {**reply, "thinking": reply["reasoning_content"]}
        elif is_raw and not transcript.is_parsed:
            reply = {"role": "assistant", "content": text}
        return Answer(str(result), text, [*before, reply], transcript.messages, transcript)
    text = result or ""
    if turns and "tool_calls" not in turns[-1] and turns[-1]["content"].strip() == text.strip():
        turns.pop()
    reply = {"role": "assistant", "content": text}
    return Answer(result, text, [reply], [*task.messages, *turns, reply], transcript)


def _turns(task: PromptTask, transcript: Transcript) -> list[Message]:
    """List the last call's messages from the model's first reply on."""
    replies = [place for place, message in enumerate(transcript.messages) if message["role"] == "assistant"]
    given = sum(message["role"] == "assistant" for message in task.messages)
    return list(transcript.messages[replies[min(given, len(replies) - 1)] :]) if replies else []
