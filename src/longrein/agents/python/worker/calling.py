"""Calling the agent's function in the form that it has, and turning what it returns into a text."""

import asyncio
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

_RESULTS = {"agents": "final_output", "pydantic_ai": "output", "smolagents": "output", "langchain_core": "text"}
"""The frameworks that wrap an agent's result in an object, by their packages, with the attribute that holds it."""

Content = str | list[dict[str, Any]]
"""A message's content in Chat Completions. It is a list of parts only if it has an image."""


def as_text(content: Content) -> str:
    """Give what a reader gets that takes no images."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "[An image is here, and cannot be shown.]") for part in content)


class Caller:
    def __init__(self, function: Callable[..., Any], session: Any, quoted: str) -> None:
        """`quoted` is the text of the task's earlier turns."""
        self._function = function
        self._session = session
        self._start = (f"{session.system}\n\n" if session.system else "") + quoted
        first, *others = inspect.signature(function).parameters.values()
        self.takes_session = first.kind == first.VAR_POSITIONAL or any(map(_is_for_session, others[:1]))
        self._takes_chat = first.name == "messages" and not self.takes_session

    def would_lose_images(self, earlier: list[dict[str, Any]]) -> bool:
        """A function that takes only a message gets the earlier turns as a text."""
        return not (self.takes_session or self._takes_chat) and any(isinstance(m["content"], list) for m in earlier)

    def answer(self, message: Content, loop: asyncio.AbstractEventLoop) -> str:
        result = self._function(*self._arguments(message))
        reply = as_reply(loop.run_until_complete(result) if inspect.isawaitable(result) else result)
        if self._takes_chat:
            self._session.messages.append({"role": "assistant", "content": reply})
        return reply

    def _arguments(self, message: Content) -> list[Any]:
        """A function with no session must not miss the task's rules and its earlier turns."""
        if self.takes_session:
            return [message, self._session]
        if self._takes_chat:
            self._session.messages.append({"role": "user", "content": message})
            return [list(self._session.messages)]
        start, self._start = self._start, ""
        if isinstance(message, str):
            return [start + message]
        return [[{"type": "text", "text": start}, *message] if start else message]


def _is_for_session(parameter: inspect.Parameter) -> bool:
    is_required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
    return is_required or parameter.name == "session"


def as_reply(result: Any) -> str:
    """A structured result becomes JSON."""
    result = _unwrapped(result)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the function must return its result, and not yield it")
    if isinstance(result, Mapping | list | tuple) or _fields(result) is not None:
        return json.dumps(result, ensure_ascii=False, default=_as_json)
    return "" if result is None else str(result)


def _unwrapped(result: Any) -> Any:
    match result:
        case {"messages": [*_, last]} if _package(last) == "langchain_core":  # LangGraph's state
            return result.get("structured_response") or last.text
    attribute = _RESULTS.get(_package(result))
    return getattr(result, attribute, result) if attribute else result


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _fields(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _as_json(value: Any) -> Any:
    if (fields := _fields(value)) is not None:
        return fields
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
