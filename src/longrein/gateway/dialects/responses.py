"""OpenAI's Responses API. What it stores lasts as long as the episode."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from longrein.core.chat import MAX_VALUES, Request, Response, tool_call
from longrein.core.episode import Message
from longrein.core.session import CONTEXT_FULL, Refused
from longrein.gateway.dialects import tools, wire
from longrein.gateway.dialects.tools import SEARCH, Definition, Toolset, flat_name
from longrein.gateway.dialects.wire import Json
from longrein.gateway.limits import MAX_BYTES, warn_ignored

_EMPTY: dict[str, Json] = {
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
    "tool_search_call": {},
}
"""A call's item holds these values when its stream begins."""


class _Said(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: wire.Shown = ""


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: wire.Text = ""
    summary: wire.Text = ""


class _Call(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def neutral(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return tool_call(flat_name(self.namespace, self.name), arguments, self.call_id)


class _CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: wire.Shown = ""


class _Search(BaseModel):
    type: Literal["tool_search_call"]
    call_id: str
    arguments: Any = None

    def neutral(self) -> Json:
        return tool_call(SEARCH, self.arguments, self.call_id)


class _Found(BaseModel):
    type: Literal["tool_search_output"]
    call_id: str
    tools: list[Definition]


class _MoreTools(BaseModel):
    type: Literal["additional_tools"]
    tools: list[Definition]


class _ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


_Item = Annotated[
    _Said | _Reasoning | _Call | _CallOutput | _Search | _Found | _MoreTools | _ItemReference,
    Field(discriminator="type"),
]


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [{"type": "message" if "role" in i else "item_reference", **i} if isinstance(i, dict) else i for i in given]


class _InputItems(BaseModel):
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]


class _ReasoningConfig(wire.Body):
    effort: str | None = None
    summary: Any = None
    """An agent always gets the whole reasoning, so that it can send it back."""


class _TextConfig(wire.Body):
    format: Any = None


class ResponsesBody(_InputItems, wire.Body):
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: None = None
    background: Literal[False] | None = None
    tools: list[Definition] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningConfig | None = None
    text: _TextConfig | None = None
    truncation: str | None = None
    include: list[str] | None = None
    max_output_tokens: PositiveInt | None = None
    store: bool | None = None
    stream: bool | None = None


async def respond(data: Any, session: wire.Answerer) -> web.Response:
    body = wire.read(ResponsesBody, data, session.sees_images)
    items = _recall(session, body.previous_response_id) if body.previous_response_id else []
    for item in body.input:
        items += _recall(session, item.id) if isinstance(item, _ItemReference) else [item]
        if len(items) > MAX_VALUES:
            break
    if len(items) > MAX_VALUES or sum(len(str(part)) for item in items for part in vars(item).values()) > MAX_BYTES:
        raise Refused("With the items that it refers to, the request is too large.", CONTEXT_FULL)
    toolset = Toolset([*(body.tools or ()), *(t for item in items if isinstance(item, _MoreTools) for t in item.tools)])
    response = await session.answer(_request(body, items, toolset))
    answer = _answer(response, body, toolset, session.endpoint.model)
    if body.store is not False:
        output = wire.read(_InputItems, {"input": answer["output"]}).input
        session.stored[answer["id"]] = [*items, *output]
        session.stored |= {sent["id"]: [item] for sent, item in zip(answer["output"], output, strict=True)}
    if not body.stream:
        return wire.whole(answer)
    return wire.stream({**event, "sequence_number": number} for number, event in enumerate(_events(answer)))


def _recall(session: wire.Answerer, id: str) -> list[_Item]:
    if id not in session.stored:
        raise Refused(f"This episode has stored nothing with the id {id!r}.", "previous_response_not_found")
    return list(session.stored[id])


def _request(body: ResponsesBody, items: Sequence[_Item], toolset: Toolset) -> Request:
    wire.warn_unenforced(tool_choice=body.tool_choice not in (None, "auto", "none"))
    wire.warn_unenforced(**{"text.format": body.text and body.text.format not in (None, {"type": "text"})})
    if body.truncation == "auto":
        warn_ignored("truncation", "It is ignored, so a prompt that does not fit the context is refused.")
    if "message.output_text.logprobs" in (body.include or ()):
        warn_ignored("include: message.output_text.logprobs")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = [*system, *_messages(items, toolset)]
    if not messages:
        raise Refused("input: expected a message")
    return Request(
        messages=messages,
        tools=toolset.listed,
        deferred_tools=toolset.deferred,
        may_call_tools=body.tool_choice != "none",
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )


def _messages(items: Sequence[_Item], toolset: Toolset) -> Sequence[Message]:
    """One reply comes as several items, in the order reasoning, text, calls."""
    messages: list[Json] = []

    def reply(*unless_it_has: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case _Reasoning():
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = item.content or item.summary
            case _Said(role="assistant"):
                reply("content")["content"] = item.content
            case _Call() | _Search():
                reply().setdefault("tool_calls", []).append(item.neutral())
            case _Found():
                found = tools.describe_found(toolset.load(item.tools))
                messages.append({"role": "tool", "content": found, "tool_call_id": item.call_id})
            case _CallOutput():
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            case _Said():
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
    return messages


def _answer(response: Response, body: ResponsesBody, toolset: Toolset, model: str) -> Json:
    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "incomplete" if response.cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if response.cut else None,
        "error": None,
        "output": list(_output(response, toolset)),
        "previous_response_id": body.previous_response_id,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "tool_choice": body.tool_choice or "auto",
        "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools or ()],
        "usage": {
            "input_tokens": response.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": response.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": response.prompt_tokens + response.reply_tokens,
        },
    }


def _output(response: Response, toolset: Toolset) -> Iterator[Json]:
    message = response.message
    status = "incomplete" if response.cut else "completed"
    if reasoning := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": _id("rs"), "summary": [], "content": content}
    if message["content"] or "tool_calls" not in message:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {"type": "message", "id": _id("msg"), "role": "assistant", "status": status, "content": content}
    for call in wire.tool_calls(response):
        yield {**toolset.as_item(**call["function"]), "id": _id("fc"), "call_id": call["id"], "status": status}


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _events(answer: Json) -> Iterator[Json]:
    begun: Json = {**answer, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(answer["output"]):
        empty: Json = _EMPTY.get(item["type"], {"content": []})
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}
        yield from ({**event, "item_id": item["id"], "output_index": index} for event in _filling(item))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{answer['status']}", "response": answer}


def _filling(item: Json) -> Iterator[Json]:
    if item["type"] in _EMPTY:
        for key in _EMPTY[item["type"]]:
            yield {"type": f"response.{item['type']}_{key}.delta", "delta": item[key]}
            yield {"type": f"response.{item['type']}_{key}.done", key: item[key], "name": item["name"]}
        return
    [part] = item["content"]
    yield {"type": "response.content_part.added", "content_index": 0, "part": {**part, "text": ""}}
    yield {"type": f"response.{part['type']}.delta", "content_index": 0, "delta": part["text"], "logprobs": []}
    yield {"type": f"response.{part['type']}.done", "content_index": 0, "text": part["text"], "logprobs": []}
    yield {"type": "response.content_part.done", "content_index": 0, "part": part}
