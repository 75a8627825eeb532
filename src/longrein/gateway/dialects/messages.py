"""Anthropic's Messages."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, PositiveInt, ValidationInfo

from longrein.core.chat import Request, Response, Tool, dump_json, tool_call
from longrein.core.episode import Message
from longrein.core.images import Image, Part, as_lines, concatenated
from longrein.core.session import CONTEXT_FULL, Refused
from longrein.gateway.dialects import tools, wire
from longrein.gateway.dialects.wire import Json

_SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none."""
_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code starts its system prompt with this line. It changes between requests, which would then share nothing."""


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Image(BaseModel):
    type: Literal["image"]
    image: InstanceOf[Image]


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class _ToolReference(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


_Returned = Annotated[_Text | _Image | _ToolReference, Field(discriminator="type")]


def _as_blocks(content: Any, info: ValidationInfo) -> Any:
    if isinstance(content, str | None):
        return [{"type": "text", "text": content or ""}]
    if not isinstance(content, list):
        return content
    images = [wire.shows_images(info) and wire.image_in(part) for part in content]
    pairs = zip(content, images, strict=True)
    return [{"type": "image", "image": image} if image else wire.as_text_part(part) for part, image in pairs]


def _said(blocks: Sequence[BaseModel]) -> list[Part]:
    return [each.text if isinstance(each, _Text) else each.image for each in blocks if isinstance(each, _Text | _Image)]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Returned], BeforeValidator(_as_blocks)] = []
    is_error: bool | None = None

    def neutral(self, offered: Mapping[str, Tool]) -> Message:
        texts = _said(self.content)
        if names := [block.tool_name for block in self.content if isinstance(block, _ToolReference)]:
            texts.append(tools.describe_found(offered[name] for name in dict.fromkeys(names) if name in offered))
        text = concatenated(["Error: " * bool(self.is_error), as_lines(texts)])
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}


class _Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]],
        BeforeValidator(_as_blocks),
    ]

    def neutral(self, offered: Mapping[str, Tool]) -> Iterator[Message]:
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        yield from (block.neutral(offered) for block in results)
        message: Json = {"role": self.role, "content": as_lines(_said(self.content))}
        if thoughts := [block.thinking for block in self.content if isinstance(block, _Thinking)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [
            tool_call(block.name, block.input, block.id) for block in self.content if isinstance(block, _ToolUse)
        ]:
            message["tool_calls"] = calls
        if message["content"] or not results:
            yield message


class _Tool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    defer_loading: bool | None = None
    strict: bool | None = None

    def neutral(self) -> Tool:
        wire.warn_unenforced(strict=self.strict)
        schema = self.input_schema or {}
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return tools.function_tool(self.name, self.description, schema | examples)


class _ThinkingConfig(wire.Body):
    type: str = "adaptive"
    display: Any = None
    """`display` says how much of a thought is returned. An agent always gets all of it, so that it can send it back."""


class _OutputConfig(wire.Body):
    effort: str | None = None
    format: Any = None


class MessagesBody(wire.Body):
    messages: list[_Turn] = Field(min_length=1)
    system: wire.Text = ""
    tools: list[_Tool] | None = None
    tool_choice: Json | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: wire.Stops = []
    stream: bool | None = None

    def neutral(self) -> Request:
        choice = self.tool_choice or {}
        output = self.output_config or _OutputConfig()
        wire.warn_unenforced(tool_choice=choice.get("type", "auto") not in ("auto", "none"))
        wire.warn_unenforced(**{"output_config.format": output.format})
        listed, deferred = self._tools()
        offered = {tool["function"]["name"]: tool for tool in (*listed, *deferred)}
        system = self.system.partition("\n")[2] if self.system.startswith(_ATTRIBUTION) else self.system
        messages = [part for message in self.messages for part in message.neutral(offered)]
        return Request(
            messages=[{"role": "system", "content": system}, *messages] if system else messages,
            tools=listed,
            deferred_tools=deferred,
            may_call_tools=choice.get("type") != "none",
            parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            thinking={"enabled": True, "disabled": False}.get(self.thinking.type) if self.thinking else None,
            reasoning_effort=output.effort,
            continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        )

    def _tools(self) -> tuple[list[Tool], list[Tool]]:
        """Give the listed tools and the deferred ones. None is deferred for a search that is left out."""
        may_defer = not any((tool.type or "").startswith("tool_search") for tool in self.tools or ())
        listed, deferred = list[Tool](), list[Tool]()
        for index, tool in enumerate(self.tools or ()):
            if tool.type and tool.type != "custom":
                tools.leave_out(tool.type)
            elif not tool.name or tool.input_schema is None:
                raise Refused(f"tools.{index}: expected a name and an input_schema")
            else:
                (deferred if tool.defer_loading and may_defer else listed).append(tool.neutral())
        return listed, deferred


async def create(data: Any, session: wire.Answerer) -> web.Response:
    body = wire.read(MessagesBody, data, session.sees_images)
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


async def count_tokens(data: Any, session: wire.Answerer) -> web.Response:
    request = wire.read(MessagesBody, data, session.sees_images).neutral()
    return wire.whole({"input_tokens": await session.count_tokens(request)})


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
    ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
    usage = answer["usage"]
    begun = {**answer, **dict.fromkeys(ending), "content": [], "usage": {**usage, "output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(answer["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": dump_json(block["input"]).decode()}]
        else:
            empty = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
