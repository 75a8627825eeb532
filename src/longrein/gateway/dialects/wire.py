"""What the dialects share."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from longrein.core.chat import Response, Tool
from longrein.core.errors import describe_invalid
from longrein.core.session import Refused, derive_seed
from longrein.core.settings import as_list

log = logging.getLogger(__name__)

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=BaseModel)


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported")
    return "\n".join(texts)


Text = Annotated[str, BeforeValidator(_as_text)]
Stops = Annotated[list[Annotated[str, Field(max_length=4096)]], BeforeValidator(as_list), Field(max_length=16)]


def read(body: type[BodyT], data: Any) -> BodyT:
    try:
        return body.model_validate(data)
    except ValidationError as error:
        raise Refused(describe_invalid(error)) from None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@cache
def warn_unenforced(field: str) -> None:
    log.warning("The agent sets %s. It is not enforced, since constrained replies would not be the policy's.", field)


def tool_calls(response: Response) -> Iterator[Json]:
    """Give each tool call an id. It is deterministic and 9 characters long, since templates show or check ids."""
    for index, call in enumerate(response.message.get("tool_calls", ())):
        yield {**call, "id": f"{derive_seed(response.prompt_tokens, len(response.call.messages), index):016x}"[-9:]}


def whole(data: Json) -> web.Response:
    return web.Response(body=orjson.dumps(data), content_type="application/json")


def stream(events: Iterable[Mapping[str, Any]], end: bytes = b"") -> web.Response:
    """A reply is parsed whole, so it is streamed whole. That way an error still has its HTTP status."""
    body = b"".join(
        b"%sdata: %s\n\n" % (b"event: %s\n" % event["type"].encode() if "type" in event else b"", orjson.dumps(event))
        for event in events
    )
    return web.Response(body=body + end, content_type="text/event-stream")
