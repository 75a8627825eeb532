"""The one neutral form that every API dialect is turned into, and what answers it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import from_json, to_json

from longrein.core.engine import Unsampled
from longrein.core.episode import Call, Message
from longrein.core.errors import Fault
from longrein.core.images import Image, images_in
from longrein.core.settings import Settings
from longrein.core.task import Action
from longrein.core.tokens import as_tokens

Tool = Mapping[str, Any]
"""`{"type": "function", "function": {name, description, parameters}}`, as chat templates take it."""

RESPONSE_TEMPLATE_KEYS = ("response_template", "response_schema")
"""The keys under which a tokenizer says how its model's replies are parsed."""
MAX_DEPTH, MAX_VALUES = 100, 100_000
"""The limits on JSON from an agent or a model. Twice that depth can still be rendered and stored."""
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Rules:
    """How a gateway session's calls are sampled and limited, whatever the agent asks for."""

    seed: int
    temperature: float
    max_reply_tokens: int
    max_calls: int | None = None
    top_p: float = 1.0
    tool_names: Mapping[str, str] = field(default_factory=dict)
    """The names that the model sees instead of the agent's names for its tools."""
    reference: Sequence[Action] = ()
    """The task's solution, for a session that needs it."""
    progress: tuple[int, int] = (0, 0)
    """The step that the episode belongs to, and the run's last step."""
    part: str = ""
    """The name of the mix's part that the episode belongs to."""
    user_replies: Sequence[Message] = ()
    """What the simulated user's model answered in the parent episode, up to the fork."""


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    may_call_tools: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    earlier: Sequence[Call] = ()
    """The earlier calls of its episode that have been answered."""
    deferred_tools: Sequence[Tool] = ()
    """Tools that may be called, though the prompt does not list them. A tool's result may have shown them."""
    parallel_tool_calls: bool = True
    """Whether the agent takes more than a reply's first call."""
    thinking: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    """Whether the last message is a prefill: the start of the reply."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of Chat Completions, for an API that takes them. None leaves a field out."""

    @property
    def images(self) -> list[Image]:
        return images_in(*(message.get("content") for message in self.messages))

    def estimate_tokens(self) -> int:
        return _estimate([self.messages, self.tools])


@dataclass(frozen=True)
class Response:
    call: Call
    cut: bool
    """Whether the reply ran out of tokens."""
    prompt_tokens: int
    reply_tokens: int
    stop: str | None = None
    """The request's stop text that ended the reply, if one did."""
    unparsed_call: bool = False
    """Whether the reply looks like a tool call, and is text because it does not parse."""

    @property
    def message(self) -> Message:
        return self.call.messages[-1]

    @classmethod
    def without_tokens(
        cls, request: Request, message: Message, *, cut: bool = False, usage: tuple[int, int] = (0, 0)
    ) -> "Response":
        """Make a chat backend's answer. The prompt and reply tokens that `usage` lacks are estimated."""
        call = Call(as_tokens([]), Unsampled.of(as_tokens([])), 1.0, [*request.messages, message], request.tools)
        return cls(call, cut, usage[0] or request.estimate_tokens(), usage[1] or _estimate(message))


def _estimate(data: object) -> int:
    return len(dump_json(data)) // _CHARACTERS_PER_TOKEN


class Responder(ABC):
    """Answers a chat request with a message. It may be the policy, a chat backend or an auxiliary model."""

    native_tools = True
    """Whether the model's own chat template knows tools."""
    context: int | None = None
    """The most tokens in a call, if that is known."""
    needs_reference = False
    sees_images = False
    """Whether its requests keep their images. If not, each is replaced with a note."""
    has_response_template = False
    """Whether the model's tokenizer says how its replies are parsed."""
    decode: Callable[..., str] | None = None
    """Turns the tokens of its calls into text. It is None if the calls go through no chat template here."""

    @abstractmethod
    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        """Raises Refused if the request is at fault, and Fault if we are."""

    async def embed(self, request: Mapping[str, Any]) -> str:
        """Answer a request of OpenAI's API for embeddings, with that API's JSON."""
        raise Fault("it gives no embeddings, as the kind openai does")

    async def check_images(self, request: Request) -> None:
        """Decode the request's new images, off the event loop. Raises Refused for one that cannot be shown."""
        return

    def recorded_reply(self, model: str, request: Request) -> Message | None:
        """What another model of the agent answered to this request in the episode's parent, before the fork."""
        return None

    def count_tokens(self, request: Request) -> int:
        return request.estimate_tokens()


class ChatBackend(Settings, ABC):
    """An `engine` that answers with messages instead of tokens. With no logprobs, it serves evals and SFT."""

    kind: str

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Responder]: ...


@cache
def tool_formats() -> Mapping[str, Mapping[str, Any]]:
    """Read the response template of each family of models, by its name."""
    return dict(yaml.safe_load(Path(__file__).with_name("tool_formats.yaml").read_bytes()))


def find_call_markup(text: str) -> re.Match[str] | None:
    """Find the first piece of a tool call, in any known format. In a reply, it shows a call that did not parse."""
    return re.search("|".join(template["markup"] for template in tool_formats().values()), text)


def dump_json(data: Any) -> bytes:
    """Write JSON that may hold messages. A call's arguments may have integers of any size, which orjson refuses."""
    return to_json(data, inf_nan_mode="null", fallback=lambda array: array.tolist())


def load_json(text: str | bytes) -> Any:
    """Read JSON that may hold messages, and keep its integers exact. Raises ValueError."""
    return from_json(text, allow_inf_nan=False)


def is_too_complex(data: Any) -> bool:
    level, values = [data], 0
    for _ in range(MAX_DEPTH + 1):
        holders = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        values += sum(map(len, holders))
        if not holders or values > MAX_VALUES:
            return bool(holders)
        level = [value for holder in holders for value in holder]
    return True


def as_arguments(arguments: Any) -> Any:
    """A tool call's arguments as the object that templates want. A harness may send back any text in its place."""
    try:
        parsed = load_json(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) and not is_too_complex(parsed) else {"arguments": arguments}


def tool_call(name: str, arguments: Any, id: str | None = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": as_arguments(arguments)}}
    return {"id": id, **call} if id else call


def with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call as OpenAI's API writes it."""
    return {**call, "function": {**call["function"], "arguments": dump_json(call["function"]["arguments"]).decode()}}
