"""The one neutral form that every API dialect is turned into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from longrein.core.episode import Call, Message
from longrein.core.line import Rules

Tool = Mapping[str, Any]
"""`{"type": "function", "function": {name, description, parameters}}`, as chat templates take it."""


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    may_call_tools: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Response:
    call: Call
    cut: bool
    """Whether the reply ran out of tokens."""

    @property
    def message(self) -> Message:
        return self.call.messages[-1]


class Responder(Protocol):
    """Messages in, a message out."""

    @property
    def native_tools(self) -> bool: ...

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        """Raises Refused if the request is at fault, and Fault if we are."""
