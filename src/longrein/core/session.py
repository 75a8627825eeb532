"""A gateway session is one attempt's own connection to the model: its endpoint, its limits and its record."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from longrein.core.agent import Endpoint
from longrein.core.chat import Responder, Rules
from longrein.core.episode import Call, Message, OtherCall, Outcome, RefusedRequest


class GatewaySession(Protocol):
    endpoint: Endpoint
    rules: Rules
    needs_reference: bool
    """Whether its replies come from the task's reference solution, and not from a model."""
    control_url: str | None
    """Where another machine can call its methods. The agent never learns it."""
    calls: list[Call]
    """The calls that were answered. Only the gateway's own machine has them."""
    other_calls: list[OtherCall]
    """The calls that other models have answered. Only the gateway's own machine has them."""
    unanswered: Sequence[Message]
    """The new messages of a last request that a limit left without a reply."""
    refused: list[RefusedRequest]
    """The requests that were refused. Only the gateway's own machine has them."""
    was_called: bool
    """Whether the model has begun a reply, even one on which the agent hung up."""
    refusal: "Refused | None"
    """Why the latest request was refused, if it was."""
    cut: bool
    """Whether a reply ran out of tokens."""

    @property
    def answered(self) -> int:
        """How many calls have been answered. Another machine learns that with `refresh` and `close`."""

    async def refresh(self) -> None:
        """Bring `answered` up to date."""

    async def update_rules(self, rules: Rules) -> None:
        """Replace the rules, before the agent starts."""

    async def set_paused(self, paused: bool) -> None:
        """Stop the agent's clock, or start it again."""

    async def set_pace(self, pace: float) -> None:
        """Slow the agent's clock to this share of real time, while it waits for a CPU."""

    async def wait_for_limit(self, seconds: float) -> Outcome:
        """Wait until the agent asks for a call too many, keeps being refused or hanging up, or has used this time.

        Raises Fault if the engine fails.
        """

    async def transcript(self) -> dict[str, Any]:
        """The fields of a Transcript, but for the outcome."""

    async def close(self) -> None:
        """Stop the calls under way, and take no more."""


class SessionFactory(Protocol):
    responder: Responder

    def open(self, rules: Rules) -> AbstractContextManager[GatewaySession]: ...

    def answered_by(self, responder: Responder) -> "SessionFactory": ...


class Refused(Exception):
    """A request that will not be answered, however often it is sent."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


CONTEXT_FULL = "context_length_exceeded"
BAD_IMAGE = "invalid_image"
HUNG_UP = "hung_up"
TOO_LATE = "too_late"
"""The agent's client has stopped waiting for the engine, and has had no reply since."""

# No API but OpenAI's has a code for it. These are the wordings that Strands and LiteLLM know, by their common parts.
_OVERFLOW = re.compile(
    r"context[ _](length|limit|window|size)|exceeds the available context|max_model_len|exceed\w* (customer )?model max"
    r"|(prompt|input)( is)? too (long|large)|too large for model|too many (input |total text )?(tokens|bytes)"
    r"|input tokens exceed|exceeds the maximum number of tokens|maximum (input|model) length|maximum allowed length"
    r"|`max_new_tokens` must be|current length is \d+ while limit is"
    r"|too much media|too many images and documents|image inputs but this model supports at most",
    re.IGNORECASE,
)
_THROTTLING = re.compile(r"throttl|rate.limit|please wait|per (min|day)", re.IGNORECASE)
"""Bedrock says "Too many tokens, please wait", and a proxy may pass that on under any status."""


def too_late(session: GatewaySession) -> bool:
    """Whether the engine's slowness had the last word, so that the episode says nothing about the policy."""
    return bool(session.refusal and session.refusal.code == TOO_LATE)


def is_context_overflow(error: str) -> bool:
    """Whether an API's error says that the conversation is too long."""
    return bool(_OVERFLOW.search(error)) and not _THROTTLING.search(error)


def derive_seed(*parts: str | int) -> int:
    """The same on every machine, and small enough for every engine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
