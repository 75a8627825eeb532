"""OpenAI's Chat Completions."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt

from longrein.core.chat import Request, Response, as_arguments, with_json_arguments
from longrein.core.episode import Message
from longrein.core.session import Refused
from longrein.gateway.dialects import wire
from longrein.gateway.dialects.wire import Json
from longrein.gateway.session import RecordingSession


class _Function(BaseModel):
    name: str
    arguments: Annotated[Json, BeforeValidator(as_arguments)] = {}


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: wire.Text = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def neutral(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return {**message, "role": "system"} if self.role == "developer" else message


class _Body(BaseModel):
    """Sampling settings are not read: the gateway owns them."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Any = None
    response_format: Json | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: wire.Stops = []
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None


async def complete(data: Any, session: RecordingSession) -> web.Response:
    body = wire.read(_Body, data)
    response = await session.answer(_request(body))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": session.endpoint.model}
    if not body.stream:
        choice = {"index": 0, "message": _message(response), "finish_reason": _finish_reason(response)}
        return wire.whole({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(response)})
    chunks = _chunks(response, bool((body.stream_options or {}).get("include_usage")))
    return wire.stream(({**head, "object": "chat.completion.chunk", **chunk} for chunk in chunks), b"data: [DONE]\n\n")


def error(status: int, message: str, code: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "code": code, "param": None}}


def _request(body: _Body) -> Request:
    for index, tool in enumerate(body.tools or ()):
        if not (isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)):
            raise Refused(f"tools.{index}: expected a function with a name")
    if body.tool_choice not in (None, "auto", "none"):
        wire.warn_unenforced("tool_choice")
    if body.response_format and body.response_format.get("type") != "text":
        wire.warn_unenforced("response_format")
    return Request(
        messages=[message.neutral() for message in body.messages],
        tools=body.tools or (),
        may_call_tools=body.tool_choice != "none",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
        template_args=body.chat_template_kwargs or {},
    )


def _message(response: Response) -> Json:
    message = dict(response.message)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        message["tool_calls"] = list(map(with_json_arguments, wire.tool_calls(response)))
    return message


def _chunks(response: Response, with_usage: bool) -> Iterator[Json]:
    message = _message(response)
    calls = message.pop("tool_calls", ())
    for delta in [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]:
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(response)}]}
    if with_usage:
        yield {"choices": [], "usage": _usage(response)}


def _finish_reason(response: Response) -> str:
    return "length" if response.cut else "tool_calls" if "tool_calls" in response.message else "stop"


def _usage(response: Response) -> dict[str, int]:
    prompt, reply = response.prompt_tokens, response.reply_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
