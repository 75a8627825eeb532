"""OpenAI's Chat Completions."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt

from longrein.core.chat import Request, Response, Tool, as_arguments, tool_call, with_json_arguments
from longrein.core.episode import Message
from longrein.core.session import Refused
from longrein.gateway.dialects import tools, wire
from longrein.gateway.dialects.wire import Json

_LEGACY_ID = "functions"
"""Legacy function calls have no ids. Some templates want one, of 9 characters."""


class _CalledFunction(BaseModel):
    name: str
    arguments: Annotated[Json, BeforeValidator(as_arguments)] = {}


class _Custom(BaseModel):
    name: str
    input: str = ""
    description: str | None = None
    format: Json = {}


def _as_function_call(call: Any) -> Any:
    if not (isinstance(call, dict) and call.get("type") == "custom"):
        return call
    custom = wire.read(_Custom, call.get("custom"))
    return tool_call(custom.name, {"input": custom.input}, call.get("id"))


class _ChatToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: wire.Shown = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[Annotated[_ChatToolCall, BeforeValidator(_as_function_call)]] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: _CalledFunction | None = Field(None, exclude=True)
    refusal: str | None = Field(None, exclude=True)
    prefix: bool | None = Field(None, exclude=True)
    """`prefix` is DeepSeek's and Mistral's way to ask for `continue_final_message`."""

    def neutral(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        if legacy := self.function_call:
            message["tool_calls"] = [tool_call(legacy.name, legacy.arguments, _LEGACY_ID)]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": _LEGACY_ID}
        message["content"] = self.content or self.refusal or ""
        return {**message, "role": "system"} if self.role == "developer" else message


class ChatBody(wire.Body):
    messages: list[_ChatMessage] = Field(min_length=1)
    tools: list[Json] | None = None
    functions: list[Json] | None = None
    tool_choice: Any = Field(None, validation_alias=AliasChoices("tool_choice", "function_call"))
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: wire.Stops = []
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None
    continue_final_message: bool | None = None

    @property
    def is_legacy(self) -> bool:
        """Whether it offers `functions`, and so expects one `function_call`."""
        return bool(self.functions and not self.tools)


async def complete(data: Any, session: wire.Answerer) -> web.Response:
    body = wire.read(ChatBody, data, session.sees_images)
    response = await session.answer(_request(body))
    message = _message(response, body)
    calls = next((key for key in ("tool_calls", "function_call") if key in message), None)
    finish_reason = "length" if response.cut else calls or "stop"
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": session.endpoint.model}
    if not body.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return wire.whole({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(response)})
    chunks = list(_chunks(message, finish_reason))
    if (body.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(response)})
    return wire.stream(({**head, "object": "chat.completion.chunk", **chunk} for chunk in chunks), b"data: [DONE]\n\n")


def read_request(data: Any, sees_images: bool = False) -> Request:
    return _request(wire.read(ChatBody, data, sees_images))


def error(status: int, message: str, code: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "code": code, "param": None}}


def _request(body: ChatBody) -> Request:
    wire.warn_unenforced(
        tool_choice=body.tool_choice not in (None, "auto", "none"),
        response_format=body.response_format and body.response_format.get("type") != "text",
    )
    last = body.messages[-1]
    return Request(
        messages=[message.neutral() for message in body.messages],
        tools=list(_tools(body)),
        may_call_tools=body.tool_choice != "none",
        parallel_tool_calls=body.parallel_tool_calls is not False and not body.is_legacy,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
        template_args=body.chat_template_kwargs or {},
        reasoning_effort=body.reasoning_effort,
        continue_final_message=bool(body.continue_final_message or last.prefix) and last.role == "assistant",
    )


def _tools(body: ChatBody) -> Iterator[Tool]:
    legacy: list[dict[str, Any]] = [{"type": "function", "function": function} for function in body.functions or ()]
    for index, tool in enumerate([*(body.tools or ()), *legacy]):
        match tool:
            case {"function": {"name": str()}}:
                wire.warn_unenforced(strict=tool["function"].get("strict"))
                yield tool
            case _ if _is_custom(tool):
                custom = wire.read(_Custom, tool.get("custom"))
                yield tools.custom_tool(custom.name, custom.description, custom.format.get("grammar"))
            case {"type": str(kind)} if kind != "function":
                tools.leave_out(kind)
            case _:
                raise Refused(f"tools.{index}: expected a function with a name")


def _message(response: Response, body: ChatBody) -> Json:
    message = dict(response.message)
    if "tool_calls" in message:
        custom = {tool["custom"]["name"] for tool in body.tools or () if _is_custom(tool)}
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(call, call["function"]["name"] in custom) for call in wire.tool_calls(response)]
        if body.is_legacy:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
    return message


def _is_custom(tool: Json) -> bool:
    return tool.get("type") == "custom" and "function" not in tool


def _call(call: Json, is_custom: bool) -> Json:
    if not is_custom:
        return with_json_arguments(call)
    custom = {"name": call["function"]["name"], "input": tools.custom_input(call["function"]["arguments"])}
    return {"id": call["id"], "type": "custom", "custom": custom}


def _chunks(message: Json, finish_reason: str) -> Iterator[Json]:
    calls = message.pop("tool_calls", ())
    for delta in [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]:
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}


def _usage(response: Response) -> dict[str, int]:
    prompt = response.prompt_tokens
    reply = response.reply_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
