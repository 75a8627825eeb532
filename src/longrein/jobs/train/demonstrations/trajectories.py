"""Harbor's trajectories (ATIF) as chat messages, and the replies that Terminus 2 really gave."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from longrein.core.chat import tool_call
from longrein.gateway.dialects import wire

Json = dict[str, Any]

_TERMINUS_TOOLS = {"bash_command", "mark_task_complete"}
_TERMINUS_PROSE = re.compile(
    r"(?P<thought><think>.*?</think>\s*)?(?:Analysis: (?P<analysis>.*?))?(?:(?:^|\n)Plan: (?P<plan>.*))?", re.DOTALL
)
_TERMINUS_REJECTION = "Previous response had parsing errors"


def _text_or_parts(content: Any) -> Any:
    """Parts stay as they are if one is an image, whose file is read later."""
    parts = content if isinstance(content, list) else ()
    has_image = any(isinstance(part, dict) and part.get("type") == "image" for part in parts)
    return content if has_image else _TEXT.validate_python(content)


_TEXT = TypeAdapter[str](wire.Text)
_Content = Annotated[str | list[Json], BeforeValidator(_text_or_parts)]


class _StepCall(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any] = {}


class _StepResult(BaseModel):
    source_call_id: str | None = None
    content: _Content = ""


class _Observation(BaseModel):
    results: list[_StepResult]


class _Step(BaseModel):
    source: Literal["system", "user", "agent"]
    message: _Content
    reasoning_content: str | None = None
    tool_calls: list[_StepCall] | None = None
    observation: _Observation | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None

    def messages(self) -> Iterator[Json]:
        calls = [tool_call(call.function_name, call.arguments, call.tool_call_id) for call in self.tool_calls or ()]
        is_own = not self.is_copied_context and self.llm_call_count != 0
        reply = {"reasoning_content": self.reasoning_content, "tool_calls": calls, "weight": int(is_own)}
        yield {"role": self.source.replace("agent", "assistant"), "content": self.message, **reply}
        for number, result in enumerate(self.observation.results if self.observation else ()):
            if id := result.source_call_id or (calls[number]["id"] if number < len(calls) else None):
                yield {"role": "tool", "content": result.content, "tool_call_id": id}
            elif result.content:
                yield {"role": "user", "content": result.content}


class _Author(BaseModel):
    name: str = ""
    tool_definitions: list[Json] | None = None


class Trajectory(BaseModel):
    agent: _Author
    steps: list[_Step] = Field(min_length=1)
    subagent_trajectories: list["Trajectory"] | None = None

    def chats(self) -> Iterator[tuple[str, list[Json], list[Json]]]:
        """Yield the name, the messages and the tools of the agent, and of each of its subagents."""
        messages = [message for step in self.steps for message in step.messages()]
        yield self.agent.name, messages, self.agent.tool_definitions or []
        yield from (chat for embedded in self.subagent_trajectories or () for chat in embedded.chats())


def as_terminus_spoke(messages: Sequence[Json]) -> list[Json]:
    """Terminus 2 takes only a JSON or XML text, and stores that as prose and made-up tool calls. Undo this.

    A reply that it could not parse is only context.
    """
    is_xml = any("Format your response as XML" in str(message["content"]) for message in messages[:2])
    spoken = []
    for message, answer in zip(messages, [*messages[1:], {"content": ""}], strict=True):
        if message["role"] == "tool":
            message = {"role": "user", "content": message["content"]}
        elif message["role"] == "assistant" and str(answer["content"]).startswith(_TERMINUS_REJECTION):
            message = {**message, "weight": 0}
        elif message["role"] == "assistant":
            message = _terminus_reply(message, is_xml)
        spoken.append(message)
    return spoken


def _terminus_reply(message: Json, is_xml: bool) -> Json:
    calls = [call["function"] for call in message["tool_calls"]]
    prose = _TERMINUS_PROSE.fullmatch(re.sub(r"(?<=</think>)\s*", "\n", message["content"] or "", count=1))
    if not prose and not calls:  # It was stored raw, or is a summary.
        return message
    if not prose or any(call["name"] not in _TERMINUS_TOOLS for call in calls):
        raise ValueError("a reply of Terminus 2 cannot be rebuilt; record it with trajectory_config.raw_content")
    analysis, plan = prose["analysis"] or "", prose["plan"] or ""
    commands = [call["arguments"] for call in calls if call["name"] == "bash_command"]
    is_complete = len(commands) < len(calls)
    if is_xml:
        keys = "".join(
            f'<keystrokes duration="{each.get("duration", 1.0)}">{each.get("keystrokes", "")}</keystrokes>\n'
            for each in commands
        )
        text = (
            f"<response>\n<analysis>\n{analysis}\n</analysis>\n<plan>\n{plan}\n</plan>\n<commands>\n{keys}</commands>\n"
            f"<task_complete>{json.dumps(is_complete)}</task_complete>\n</response>"
        )
    else:
        fields = {"analysis": analysis, "plan": plan, "commands": commands, "task_complete": is_complete}
        text = json.dumps(fields, indent=2, ensure_ascii=False)
    return {**message, "content": (prose["thought"] or "") + text, "tool_calls": []}
