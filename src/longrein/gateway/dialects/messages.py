"""Anthropic's Messages."""

import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from longrein.core.chat import Request, Response, tool_call
from longrein.core.episode import Message
from longrein.core.session import CONTEXT_FULL
from longrein.gateway.dialects import wire
from longrein.gateway.dialects.wire import Json
from longrein.gateway.session import RecordingSession

_SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none."""


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Use(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class _Result(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: wire.Text = ""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _Use | _Result, Field(discriminator="type")]], BeforeValidator(_as_blocks)
    ]

    def neutral(self) -> Iterator[Message]:
        results = [block for block in self.content if isinstance(block, _Result)]
        yield from ({"role": "tool", "content": block.content, "tool_call_id": block.tool_use_id} for block in results)
        message: Json = {"role": self.role, "content": "\n".join(b.text for b in self.content if isinstance(b, _Text))}
        if thoughts := [block.thinking for block in self.content if isinstance(block, _Thinking)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [tool_call(block.name, block.input, block.id) for block in self.content if isinstance(block, _Use)]:
            message["tool_calls"] = calls
        if message["content"] or not results:
            yield message


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json


class _Body(BaseModel):
    messages: list[_Message] = Field(min_length=1)
    system: wire.Text = ""
    tools: list[_Tool] | None = None
    tool_choice: Json | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: wire.Stops = []
    stream: bool | None = None

    def neutral(self) -> Request:
        choice = (self.tool_choice or {}).get("type", "auto")
        if choice not in ("auto", "none"):
            wire.warn_unenforced("tool_choice")
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Request(
            messages=[*system, *(part for message in self.messages for part in message.neutral())],
            tools=[wire.function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools or ()],
            may_call_tools=choice != "none",
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
        )


async def create(data: Any, session: RecordingSession) -> web.Response:
    body = wire.read(_Body, data)
    response = await session.answer(body.neutral())
    answer = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": session.endpoint.model,
        "content": list(_blocks(response)),
        "stop_reason": _stop_reason(response),
        "stop_sequence": response.stop,
        "usage": {"input_tokens": response.prompt_tokens, "output_tokens": response.reply_tokens},
    }
    return wire.stream(_events(answer)) if body.stream else wire.whole(answer)


async def count_tokens(data: Any, session: RecordingSession) -> web.Response:
    return wire.whole({"input_tokens": session.count_tokens(wire.read(_Body, data).neutral())})


def error(status: int, message: str, code: str) -> Json:
    kinds = {404: "not_found_error", 413: "request_too_large", 503: "api_error"}
    if code == CONTEXT_FULL:
        message = f"prompt is too long: {message}"  # the words by which this API's harnesses know to compact
    return {"type": "error", "error": {"type": kinds.get(status, "invalid_request_error"), "message": message}}


def _blocks(response: Response) -> Iterator[Json]:
    message = response.message
    if reasoning := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE}
    if message["content"] or "tool_calls" not in message:
        yield {"type": "text", "text": message["content"]}
    for call in wire.tool_calls(response):
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _stop_reason(response: Response) -> str:
    if response.cut:
        return "max_tokens"
    return "tool_use" if "tool_calls" in response.message else "stop_sequence" if response.stop else "end_turn"


def _events(answer: Json) -> Iterator[Json]:
    ending, usage = {key: answer[key] for key in ("stop_reason", "stop_sequence")}, answer["usage"]
    begun = {**answer, **dict.fromkeys(ending), "content": [], "usage": {**usage, "output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(answer["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
        else:
            empty = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
