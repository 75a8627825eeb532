"""One episode, as the agent's function sees it."""

import asyncio
import inspect
import itertools
import json
import keyword
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from .calling import Caller, Content, as_text

_UNREAD = (
    "a task has earlier turns, and the function did not read them from session.messages. "
    "A function that takes no session gets them in its message"
)
_UNSEEN = "a task's earlier turns have an image, so the function must take `messages`, or a session"
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


class Session:
    def __init__(self, channel: "_Channel", settings: Mapping[str, Any]) -> None:
        self._channel = channel
        self.base_url: str = settings["base_url"]
        self.api_key: str = settings["api_key"]
        self.model: str = settings["model"]
        self.context: int | None = settings["context"]
        self.system: str = settings["system"]
        self.options: dict[str, Any] = settings["options"]
        self.schemas: list[dict[str, Any]] = settings["schemas"]
        """The World's tools, as Chat Completions takes them."""
        self.tools = [self._as_function(schema["function"]) for schema in self.schemas]
        """The same tools as Python functions, with names, docstrings and signatures."""
        self.state: dict[str, Any] = {}
        """This and `messages` are the agent's own, and last from one user message to the next."""
        self._messages = [{"role": "system", "content": self.system}] if self.system else []
        self._messages += settings["earlier"]
        self._has_unread_turns = bool(settings["earlier"])

    @property
    def messages(self) -> list[Any]:
        """The list starts with the system message, and with the turns that the task has before the first message."""
        self._has_unread_turns = False
        return self._messages

    @messages.setter
    def messages(self, messages: list[Any]) -> None:
        self._messages = messages

    def call(self, name: str, arguments: Mapping[str, Any] | str) -> Content:
        """Call a tool. The arguments may be JSON text."""
        return self._channel.call(name, arguments).result()

    async def acall(self, name: str, arguments: Mapping[str, Any] | str) -> Content:
        return await asyncio.shield(asyncio.wrap_future(self._channel.call(name, arguments)))

    def complete(self, messages: list[Any], **fields: Any) -> dict[str, Any]:
        """Return the model's next message, for an agent with no client library."""
        body = json.dumps({"model": self.model, "messages": messages, **fields}).encode()
        request = Request(f"{self.base_url}/chat/completions", body, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                answer = json.load(response)
        except HTTPError as error:
            answer = json.load(error)
        if "error" in answer:
            raise RuntimeError(answer["error"]["message"])
        return dict(answer["choices"][0]["message"])

    def _as_function(self, schema: Mapping[str, Any]) -> Callable[..., str]:
        properties = schema["parameters"].get("properties", {})
        required = schema["parameters"].get("required", ())
        names = sorted(filter(_is_name, properties), key=lambda name: name not in required)

        def function(*values: Any, **arguments: Any) -> str:
            given = {**dict(zip(names, values, strict=False)), **arguments}
            given = {name: value for name, value in given.items() if value is not None or name in required}
            return as_text(self.call(schema["name"], given))

        parameters = [_parameter(name, properties[name], name in required) for name in names]
        notes = [
            f"    {name}: {properties[name]['description']}" for name in names if "description" in properties[name]
        ]
        function.__name__ = function.__qualname__ = schema["name"]
        function.__doc__ = "\n".join([schema["description"], *(["", "Args:", *notes] if notes else ())])
        function.__annotations__ = {**{parameter.name: parameter.annotation for parameter in parameters}, "return": str}
        vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=str)
        return function


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _parameter(name: str, schema: Mapping[str, Any], required: bool) -> inspect.Parameter:
    default = inspect.Parameter.empty if required else schema.get("default")
    kind = _TYPES.get(str(schema.get("type")), Any)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)


class _Channel:
    """The connection to the trainer. Tool calls may come from several threads at once, so one thread reads for all."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, Future[Content]] = {}
        self.inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, **data: Any) -> None:
        # A lone surrogate can be neither stored nor given to a program.
        line = json.dumps(data, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._sending:
            self._connection.sendall(line)

    def call(self, name: str, arguments: Mapping[str, Any] | str) -> "Future[Content]":
        number = next(self._numbers)
        result = self._calls[number] = Future()
        self.send(
            call=number, name=name, arguments=dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
        )
        return result

    def _listen(self) -> None:
        try:
            for data in map(json.loads, self._connection.makefile("rb")):
                if "result" in data:
                    self._calls.pop(data["result"]).set_result(data["content"])
                else:
                    self.inbox.put(data)
        finally:
            os._exit(1)


def serve_episode(
    load: Callable[[], Callable[..., Any]], is_outage: Callable[[BaseException], bool], connection: socket.socket
) -> None:
    """Answer user messages until the process is killed."""
    channel = _Channel(connection)
    settings = channel.inbox.get()
    direct = [urlsplit(settings["base_url"]).hostname, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]
    os.environ.update(settings["variables"], **dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(filter(None, direct))))
    session = Session(channel, settings)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    caller = None
    while True:
        message = channel.inbox.get()["message"]
        try:
            caller = caller or Caller(load(), session, settings["quoted"])
            if caller.would_lose_images(settings["earlier"]):
                channel.send(mistake=_UNSEEN)
                continue
            reply = caller.answer(message, loop)
            if caller.takes_session and session._has_unread_turns:
                channel.send(mistake=_UNREAD)
            else:
                channel.send(reply=reply)
        except BaseException as error:
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
            channel.send(error=f"{type(error).__name__}: {error}"[:2000], is_outage=is_outage(error))
