"""A chat backend for any API that is compatible with OpenAI's Chat Completions."""

import logging
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import orjson
from pydantic import PositiveInt

from longrein.core.chat import ChatBackend, Request, Responder, Response, Rules, tool_call, with_json_arguments
from longrein.core.episode import Message
from longrein.core.errors import InputError
from longrein.core.images import with_image_urls
from longrein.core.session import CONTEXT_FULL, Refused, is_context_overflow
from longrein.core.settings import MayChange, Seconds, Url
from longrein.system.retries import ApiFault, with_retries

log = logging.getLogger(__name__)

_FILTERED = re.compile(r"content_filter|content_?policy_?violation|invalid_prompt|input was flagged", re.IGNORECASE)
"""A content filter reads what the policy wrote, so its refusal is no outage."""
_TRANSIENT = (408, 409, 429)
_UNSUPPORTED = re.compile(r"unsupported|(not|n't) support|deprecated|array_above_max_length", re.IGNORECASE)
_DISPENSABLE = re.compile(r"\b(max_tokens|temperature|top_p|stop)\b")
"""OpenAI's reasoning models refuse these fields. No name tells which model is one, so the API's refusal has to.

Other servers ignore or refuse `max_completion_tokens`, so it is only the second choice.
"""


class OpenAI(ChatBackend):
    kind: str = "openai"
    base_url: Url
    """The base URL of an API that is compatible with OpenAI's Chat Completions."""
    model: str
    """The model's name in that API."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The default is OPENAI_API_KEY, if that is set."""
    extra: dict[str, Any] = {}
    """Extra fields for each request. They override longrein's, and null removes a field."""
    vision: bool = False
    """Whether the model is sent images. If not, it gets a note in place of each."""
    timeout: MayChange[Seconds] = 600
    """The time limit for one request, in seconds."""
    attempts: MayChange[PositiveInt] = 8
    """The most times that a request is sent while the API is throttled or down."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Responder]:
        key = os.environ.get(self.api_key_env or "OPENAI_API_KEY", "").strip()
        if self.api_key_env and not key:
            raise InputError(f"engine.api_key_env: the variable {self.api_key_env} is not set")
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            connector=aiohttp.TCPConnector(limit=0),
            trust_env=True,
        ) as session:
            yield _Client(self, session, key)


class _Client(Responder):
    def __init__(self, config: OpenAI, session: aiohttp.ClientSession, key: str) -> None:
        self._config, self._session, self._key = config, session, key
        self._unsupported: set[str] = set()
        self.sees_images = config.vision

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        left_out = set(self._unsupported)
        while True:
            body = self._body(request, rules, left_out)
            try:
                text = await with_retries(partial(self._post, "chat/completions", body), self._config.attempts)
                break
            except ApiFault as fault:
                if not fault.code:
                    raise
                left_out.add(fault.code)
        for field in sorted((left_out - self._unsupported) & {"temperature", "top_p"}):
            log.warning("%s takes no %s, so it samples with its own.", self._config.model, field)
        self._unsupported |= left_out
        try:
            response = _incoming(request, orjson.loads(text))
            return _stopped(response, request) if "stop" in left_out else response
        except (ValueError, LookupError, TypeError, AttributeError):
            if '"choices"' not in text:  # A router that has begun its answer sends its error with the status 200.
                self._check_refusal(text)
            raise self._fault(f"gave no chat completion: {text}") from None

    async def embed(self, request: Mapping[str, Any]) -> str:
        body = {**request, "model": self._config.model, **self._config.extra}
        return await with_retries(partial(self._post, "embeddings", body), self._config.attempts)

    def _body(self, request: Request, rules: Rules, left_out: set[str]) -> dict[str, Any]:
        extra = self._config.extra
        renamed = "max_tokens" in left_out or extra.get("max_completion_tokens")
        limit = min(rules.max_reply_tokens, request.max_tokens or rules.max_reply_tokens)
        body = {
            "model": self._config.model,
            "messages": list(map(_outgoing, request.messages)),
            "tools": request.tools or None,
            "tool_choice": None if request.may_call_tools or not request.tools else "none",
            "stop": request.stop or None,
            "temperature": rules.temperature,
            "top_p": rules.top_p if rules.top_p < 1 else None,
            "max_completion_tokens" if renamed else "max_tokens": limit,
            **request.fields,
        }
        return {key: value for key, value in (body | dict.fromkeys(left_out) | extra).items() if value is not None}

    async def _post(self, route: str, body: Mapping[str, Any]) -> str:
        url = f"{self._config.base_url.rstrip('/')}/{route}"
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                text, status = await response.text(errors="replace"), response.status
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._fault(f"cannot be reached: {error or 'it timed out'}", transient=True) from None
        if status == 200:
            return text
        if status != 429:
            self._check_refusal(text)
        if status in (400, 422) and _UNSUPPORTED.search(text):
            for field in _DISPENSABLE.findall(text):
                if field in body and field not in self._config.extra:
                    raise self._fault(f"answered {status}: {text}", code=field)
        pause = float(asked) if (asked := response.headers.get("Retry-After", "")).isdigit() else None
        is_transient = status >= 500 or status in _TRANSIENT
        raise self._fault(f"answered {status}: {text}", transient=is_transient, retry_after=pause, status=status)

    def _check_refusal(self, error: str) -> None:
        if is_context_overflow(error):
            raise Refused(f"This model's maximum context length is passed: {self._hidden(error):.300}", CONTEXT_FULL)
        if _FILTERED.search(error):
            raise Refused(f"This model's content filter refuses the conversation: {self._hidden(error):.300}")

    def _fault(self, cause: str, **retry: Any) -> ApiFault:
        return ApiFault(f"the API of {self._config.model} {self._hidden(cause):.400}", **retry)

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "...") if self._key else text


def _outgoing(message: Message) -> Message:
    sent = {key: value for key, value in with_image_urls(message).items() if key != "reasoning_content"}
    return {**sent, "tool_calls": list(map(with_json_arguments, sent["tool_calls"]))} if "tool_calls" in sent else sent


def _stopped(response: Response, request: Request) -> Response:
    """End a reply at its first stop text, for a model that takes none. Its tool calls came after its text."""
    content = response.message["content"]
    if not (found := [stop for stop in request.stop if stop in content]):
        return response
    stop = min(found, key=lambda stop: content.index(stop) + len(stop))
    message = {key: value for key, value in response.message.items() if key != "tool_calls"}
    messages = [*request.messages, {**message, "content": content.partition(stop)[0]}]
    return replace(response, call=replace(response.call, messages=messages), cut=False, stop=stop)


def _incoming(request: Request, body: Any) -> Response:
    choice, usage = body["choices"][0], body.get("usage") or {}
    # A reply that the server broke off is not the model's. SGLang ends one with NaN logits as if at a stop text.
    if choice.get("finish_reason") in ("abort", "error") or choice.get("matched_stop") == "NaN happened":
        raise ValueError
    given = choice["message"]
    message: dict[str, Any] = {"role": "assistant", "content": "".join(given.get("content") or "")}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = str(reasoning)
    if calls := [call["function"] for call in given.get("tool_calls") or ()]:
        message["tool_calls"] = [tool_call(call["name"], call.get("arguments")) for call in calls]
    counts = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    return Response.without_tokens(request, message, cut=choice.get("finish_reason") == "length", usage=counts)
