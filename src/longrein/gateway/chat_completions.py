"""The Chat Completions dialect."""

import logging
import secrets
import time
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from longrein.core.episode import Message
from longrein.core.line import Refused, derive_seed
from longrein.core.settings import as_list
from longrein.gateway.chat import Request, Response
from longrein.gateway.line import RecordingLine

log = logging.getLogger(__name__)


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported")
    return "\n".join(texts)


def _as_object(arguments: Any) -> Any:
    """Templates want an object. A harness may send back any text in its place."""
    try:
        parsed = orjson.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except orjson.JSONDecodeError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


class _Function(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)] = {}


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)] = ""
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
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[str], BeforeValidator(as_list), Field(max_length=16)] = []
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


async def complete(data: Any, line: RecordingLine) -> web.Response:
    body = _read(data)
    request = Request(
        messages=[message.neutral() for message in body.messages],
        tools=body.tools or (),
        may_call_tools=body.tool_choice != "none",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
    )
    response = await line.answer(request)
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": line.endpoint.model}
    if not body.stream:
        choice = {"index": 0, "message": _message(response), "finish_reason": _finish_reason(response)}
        whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(response)}
        return web.Response(body=orjson.dumps(whole), content_type="application/json")
    # A reply is parsed whole, so it is streamed whole. That way an error still has its HTTP status.
    chunks = _chunks(response, bool((body.stream_options or {}).get("include_usage")))
    events = [orjson.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    stream = b"".join(b"data: %s\n\n" % event for event in [*events, b"[DONE]"])
    return web.Response(body=stream, content_type="text/event-stream")


def _read(data: Any) -> _Body:
    try:
        body = _Body.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the request"
        raise Refused(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
    for index, tool in enumerate(body.tools or ()):
        if not (isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)):
            raise Refused(f"tools.{index}: expected a function with a name")
    if body.tool_choice not in (None, "auto", "none"):
        _warn_unenforced("tool_choice")
    if body.response_format and body.response_format.get("type") != "text":
        _warn_unenforced("response_format")
    return body


@cache
def _warn_unenforced(field: str) -> None:
    log.warning("The agent sets %s. It is not enforced, since constrained replies would not be the policy's.", field)


def _message(response: Response) -> dict[str, Any]:
    message = dict(response.message)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                # Some templates show ids to the model, so they must repeat with the seed; some want nine characters.
                "id": f"{derive_seed(len(response.call.prompt), index):016x}"[-9:],
                "type": "function",
                "function": {**call["function"], "arguments": orjson.dumps(call["function"]["arguments"]).decode()},
            }
            for index, call in enumerate(message["tool_calls"])
        ]
    return message


def _chunks(response: Response, with_usage: bool) -> Iterator[dict[str, Any]]:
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
    prompt, reply = len(response.call.prompt), len(response.call.reply.ids)
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
