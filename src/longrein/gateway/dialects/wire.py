"""What the dialects share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Protocol, TypeVar

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, ValidationInfo

from longrein.core.agent import Endpoint
from longrein.core.chat import Request, Response, dump_json
from longrein.core.errors import describe_invalid
from longrein.core.images import PART_TYPES, BadImage, Image, Part, as_lines
from longrein.core.session import BAD_IMAGE, Refused, derive_seed
from longrein.core.settings import as_list
from longrein.gateway.limits import UNENFORCED, warn_ignored

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=BaseModel)

_BOOKKEEPING = {
    *("model", "metadata", "client_metadata", "user", "user_profile_id", "workspace_id", "safety_identifier", "store"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "stream_options"),
    *("service_tier", "speed", "inference_geo", "billing_policy", "storage_routing", "prediction", "betas"),
}
"""The fields that are about a provider's accounts, caches and speed. They do not change a reply."""
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "frequency_penalty", "presence_penalty"}
_MEDIA = {
    **dict.fromkeys(PART_TYPES, "An image"),
    **dict.fromkeys(["document", "file", "input_file"], "A file"),
    **dict.fromkeys(["audio", "input_audio"], "A recording"),
    **dict.fromkeys(["video_url", "input_video"], "A video"),
}


class Answerer(Protocol):
    """What a dialect needs of a gateway session."""

    endpoint: Endpoint
    stored: dict[str, Any]
    sees_images: bool

    async def answer(self, request: Request) -> Response: ...

    async def count_tokens(self, request: Request) -> int: ...


class Body(BaseModel):
    """A request, or a group of settings in one. The log names each field that its class does not read."""

    model_config = ConfigDict(extra="allow")


def as_text_part(part: Any) -> Any:
    """Turn a part of a message into a text part, if it is one that the model can be told about."""
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return {"type": "text", "text": _as_text(content)}
        case {"type": "search_result", "title": title, "source": source, "content": content}:
            return {"type": "text", "text": f"{title} ({source})\n{_as_text(content)}"}
        case {"type": str(kind)} if kind in _MEDIA:
            warn_ignored(f"content of the type {kind}", "The model gets a note that it cannot be shown.")
            return {"type": "text", "text": f"[{_MEDIA[kind]} is here, and cannot be shown.]"}
    return part


def image_in(part: Any) -> Image | None:
    """Read a part that is an image, in the form of any API. Raises BadImage, also for one that is only named."""
    match part:
        case {"type": "image", "image": Image() as image}:  # from a file of demonstrations
            pass
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            image = Image.of_base64(data)
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            image = Image.of_url(url)
        case {"type": "image", "source": {"url": str(url)}}:
            image = Image.of_url(url)
        case {"type": str(kind)} if kind in PART_TYPES:
            raise BadImage("the image has no data; give its bytes, in base64")
        case _:
            return None
    image.size()
    return image


def shows_images(info: ValidationInfo) -> bool:
    """Whether the content that is being read keeps its images. Templates take them only from users and tools."""
    return bool(info.context) and info.data.get("role") not in ("system", "developer", "assistant")


def _as_text(content: Any, with_images: bool = False) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    pieces: list[Any] = [(with_images and image_in(part)) or as_text_part(part) for part in content]
    pieces = [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    if not all(isinstance(piece, Part) for piece in pieces):
        raise ValueError("a part is neither text nor an image, a file or a recording")
    return as_lines(pieces)


def _as_shown(content: Any, info: ValidationInfo) -> str:
    text = content if isinstance(content, str) else _as_text(content, shows_images(info))
    if not isinstance(text, str):
        raise ValueError(f"should be a valid string or a list of parts, got {content!r:.80}")
    return text


Text = Annotated[str, BeforeValidator(lambda content: _as_text(content))]
Shown = Annotated[str, PlainValidator(_as_shown)]
"""A content that keeps its images, for a model that sees them."""
Stops = Annotated[list[Annotated[str, Field(max_length=4096)]], BeforeValidator(as_list), Field(max_length=16)]


def read(body: type[BodyT], data: Any, sees_images: bool = False) -> BodyT:
    try:
        found = body.model_validate(data, context=sees_images)
    except ValidationError as error:
        if isinstance(error.errors()[0].get("ctx", {}).get("error"), BadImage):
            raise Refused(describe_invalid(error), BAD_IMAGE) from None
        raise Refused(describe_invalid(error)) from None
    _warn_unread(found)
    return found


def _warn_unread(body: object, prefix: str = "") -> None:
    if not isinstance(body, Body):
        return
    for name, value in (body.model_extra or {}).items():
        if name in _SAMPLING and value is not None:
            warn_ignored(name, "It is ignored, since the job's config decides how replies are sampled.")
        elif value and name not in _BOOKKEEPING:
            warn_ignored(prefix + name)
    for name, value in vars(body).items():
        _warn_unread(value, f"{prefix}{name}.")


def warn_unenforced(**constraints: object) -> None:
    """Each argument is a field's name, with whether the request constrains the reply through it."""
    for name in filter(constraints.get, constraints):
        warn_ignored(name, UNENFORCED)


def tool_calls(response: Response) -> Iterator[Json]:
    """Give each tool call an id. It is deterministic and 9 characters long, since templates show or check ids."""
    for index, call in enumerate(response.message.get("tool_calls", ())):
        yield {**call, "id": f"{derive_seed(response.prompt_tokens, len(response.call.messages), index):016x}"[-9:]}


def whole(data: Json) -> web.Response:
    return web.Response(body=dump_json(data), content_type="application/json")


def stream(events: Iterable[Mapping[str, Any]], end: bytes = b"") -> web.Response:
    """A reply is parsed whole, so it is streamed whole. That way an error still has its HTTP status."""
    body = b"".join(
        b"%sdata: %s\n\n" % (b"event: %s\n" % event["type"].encode() if "type" in event else b"", dump_json(event))
        for event in events
    )
    return web.Response(body=body + end, content_type="text/event-stream")
