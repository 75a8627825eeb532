"""What the gateway does not take from a request: too many bytes, too much time, and fields that it cannot honour.

Requests come from inside sandboxes, and all episodes share one event loop.
"""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aiohttp import web

from longrein.core.chat import MAX_DEPTH, MAX_VALUES, Request, is_too_complex, load_json
from longrein.core.session import Refused

log = logging.getLogger(__name__)

MAX_BYTES = 16 * 1024**2
MAX_BYTES_WITH_IMAGES = 128 * 1024**2
"""The limit for a model that sees images, since each request repeats all the earlier ones."""
MAX_SECONDS = 30
"""The time limit from a request's first byte to its last."""

_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
_TICKS = 10

UNENFORCED = "It is not enforced, since constrained replies would not be the policy's."
THINKING_SWITCHES = ("enable_thinking", "thinking")
"""Chat templates switch reasoning on and off under these names."""
_MAX_NOTICES = 100
_MAX_NAME_LENGTH = 100
_said: set[str] = set()


def warn_ignored(what: str, consequence: str = "It is ignored.") -> None:
    """Say once that a part of an agent's requests is not honoured."""
    what = repr(what[:_MAX_NAME_LENGTH])[1:-1]
    if what not in _said and len(_said) < _MAX_NOTICES:
        _said.add(what)
        log.warning("The agent sets %s. %s", what, consequence)


def template_wishes(request: Request) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each field that only a chat template can honour, with the variables of which any one would do."""
    if effort := request.reasoning_effort:
        off = dict.fromkeys(THINKING_SWITCHES, False) if effort == "none" else {}
        yield f"the reasoning effort {effort}", {"reasoning_effort": effort, **off}
    if request.thinking is not None:
        yield "thinking", dict.fromkeys(THINKING_SWITCHES, request.thinking)
    for name, value in request.template_args.items():
        yield f"chat_template_kwargs.{name}", {name: value}


async def read_body(request: web.Request) -> bytes:
    if (size := request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, size)
    try:
        body = await request.read()
    except web.RequestPayloadError as error:
        raise Refused(f"the request's body is malformed: {error}") from None
    Deadline.clear(request)
    return body


def parse_json(body: bytes) -> Any:
    if is_too_complex(data := _parse(body)):
        raise Refused(f"the request has more than {MAX_VALUES} values, or is nested more than {MAX_DEPTH} deep")
    return data


def _parse(body: bytes) -> Any:
    with suppress(ValueError):
        return load_json(body)
    try:  # a harness that shortens a tool's output may cut a character in half
        return load_json(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise Refused(f"the request is not valid JSON: {error}") from None


class Deadline(asyncio.Protocol):
    """Wraps aiohttp's protocol with a time limit, since it would wait for ever for the rest of a request."""

    def __init__(self, http: asyncio.Protocol) -> None:
        self._http = http
        self._timer: asyncio.TimerHandle | None = None

    @staticmethod
    def clear(request: web.Request) -> None:
        if request.transport and isinstance(deadline := request.transport.get_protocol(), Deadline):
            deadline._stop()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._start()
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._start()
        self._http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop()
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _start(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(MAX_SECONDS / _TICKS, self._tick, _TICKS)

    def _tick(self, left: int) -> None:
        """The limit passes in ticks, so a time in which the gateway was too busy to read counts as only one."""
        if left == 1:
            self._refuse()
        else:
            self._timer = asyncio.get_running_loop().call_later(MAX_SECONDS / _TICKS, self._tick, left - 1)

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self) -> None:
        self._transport.write(_TOO_SLOW)
        self._transport.close()
