"""The gateway's server. Each session has a secret in its URL's path, since agents often hard-code their API key."""

import asyncio
import copy
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import validate_call

from longrein.core.agent import POLICY, Endpoint
from longrein.core.chat import Responder, Rules
from longrein.core.errors import Fault, InputError, JobError
from longrein.core.session import BAD_IMAGE, Refused
from longrein.gateway.config import GatewayConfig
from longrein.gateway.dialects import chat_completions, messages, responses, wire
from longrein.gateway.limits import MAX_BYTES, MAX_BYTES_WITH_IMAGES, Deadline, parse_json, read_body
from longrein.gateway.other_models import AgentModels, OtherModel, Relay
from longrein.gateway.session import RecordingSession
from longrein.system.heap import fewer_collections

log = logging.getLogger(__name__)

_HTTP_LOG = logging.Logger("aiohttp", logging.CRITICAL)
"""aiohttp's own logger would print a traceback for each malformed request."""

Dialect = Callable[[Any, wire.Answerer], Awaitable[web.Response]]
_ROUTES: dict[str, Dialect] = {
    "chat/completions": chat_completions.complete,
    "responses": responses.respond,
    "messages": messages.create,
    "messages/count_tokens": messages.count_tokens,
    # Anthropic's clients add /v1 themselves, and may have been given the same URL as OpenAI's.
    "v1/messages": messages.create,
    "v1/messages/count_tokens": messages.count_tokens,
}
_EMBEDDINGS = "embeddings"
_CONTROLS = {
    name: validate_call(getattr(RecordingSession, name))
    for name in ("refresh", "update_rules", "set_paused", "set_pace", "wait_for_limit", "transcript", "close")
}
_LONG_POLL_SECONDS, _KEEP_ALIVE_SECONDS = 40, 50
"""Proxies often give up after a minute of silence, Node's fetch after five, and OpenAI's clients after ten."""
_EVENTS = "text/event-stream"


class Gateway:
    """The HTTP server that answers agents' model calls. As a SessionFactory, it opens a session for each episode."""

    def __init__(self, responder: Responder, models: Mapping[str, AgentModels] | None = None) -> None:
        """`models` has those of each part of a mix. Without them, the responder answers under every name."""
        self.responder = responder
        self._agent_models = models or {}
        self._sessions: dict[str, RecordingSession] = {}
        """A session is listed by the path of its endpoint and that of its control URL. Each has its own secret."""
        self._url = ""

    @asynccontextmanager
    async def listening(self, config: GatewayConfig) -> AsyncIterator["Gateway"]:
        most = MAX_BYTES_WITH_IMAGES if self.responder.sees_images else MAX_BYTES
        app = web.Application(middlewares=[_kept_alive, _errors_as_json], client_max_size=most)
        for path, dialect in _ROUTES.items():
            app.router.add_post(f"/{{secret}}/v1/{path}", partial(self._answer, dialect))
        app.router.add_post("/{secret}/v1/{other:.*}", partial(self._answer, None))
        app.router.add_get("/{secret}/v1/models", self._models)
        app.router.add_post(f"/{{secret}}/control/{{method:{'|'.join(_CONTROLS)}}}", self._control)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=_HTTP_LOG, shutdown_timeout=1)
        await runner.setup()
        try:
            assert runner.server
            with closing(await _listen(runner.server, config)) as server, fewer_collections():
                host, port = server.sockets[0].getsockname()[:2]
                host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
                self._url = (config.public_url or f"http://{host}:{port}").rstrip("/")
                yield self
        finally:
            await runner.cleanup()

    def answered_by(self, responder: Responder) -> "Gateway":
        """Make this listening server a SessionFactory whose sessions go to another Responder."""
        other = copy.copy(self)
        other.responder = responder
        return other

    @contextmanager
    def open(self, rules: Rules) -> Iterator[RecordingSession]:
        path = f"/{secrets.token_hex(16)}/v1"
        control = f"/{secrets.token_hex(16)}/control"
        endpoint = Endpoint(
            self._url + path,
            POLICY,
            self.responder.native_tools,
            context=self.responder.context,
            max_reply_tokens=rules.max_reply_tokens,
            sees_images=self.responder.sees_images,
        )
        session = RecordingSession(endpoint, rules, self.responder, self._url + control)
        self._sessions |= {path: session, control: session}
        try:
            yield session
        finally:
            del self._sessions[path], self._sessions[control]
            session.cancel_calls()
        if session.mistake:
            raise session.mistake

    async def _control(self, request: web.Request) -> web.Response:
        """Call a session's method for a RemoteSession. It is a long poll: after a null answer, ask again."""
        session = self._session(request, "control")
        arguments = parse_json(await read_body(request))
        result = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONG_POLL_SECONDS):
                result = await _CONTROLS[request.match_info["method"]](session, *arguments)
        refusal = session.refusal and [str(session.refusal), session.refusal.code]
        state = {"was_called": session.was_called, "answered": session.answered, "refusal": refusal}
        return web.json_response({"result": result, **state})

    async def _answer(self, dialect: Dialect | None, request: web.Request) -> web.Response:
        session = self._session(request)
        route = request.path.partition("/v1/")[2]
        body = b""
        try:
            body = await read_body(request)
            data: Any = parse_json(body) if dialect or route == _EMBEDDINGS else None
            if other := self._other_model(session, data, route):
                relay = Relay(session, other, data)
                return await (dialect(relay.data, relay) if dialect else relay.embed(data))
            if dialect is None:
                raise web.HTTPNotFound(text=f"The gateway has no route {route!r:.200}.")
            return await dialect(data, session)
        except Refused as refusal:
            session.store_refused(route, refusal.code, str(refusal), body)
            session.record_refusal(refusal)
            raise
        except web.HTTPClientError as error:
            session.store_refused(route, _code(error), error.text or error.reason, body)
            if session.sees_images and isinstance(error, web.HTTPRequestEntityTooLarge):
                session.record_refusal(Refused(f"the request is too large: {error.text}", BAD_IMAGE))
            raise

    def _other_model(self, session: RecordingSession, data: Any, route: str) -> OtherModel | None:
        models = self._agent_models.get(session.rules.part)
        if not (models and isinstance(data, dict) and isinstance(name := data.get("model"), str)):
            return None
        try:
            return models.find(name, embeds=route == _EMBEDDINGS)
        except InputError as mistake:
            session.end_job(mistake)
            raise Refused(str(mistake)) from None

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._session(request).endpoint.model, "object": "model", "created": 0, "owned_by": "longrein"}
        return web.json_response({"object": "list", "data": [model]})

    def _session(self, request: web.Request, kind: str = "v1") -> RecordingSession:
        if not (session := self._sessions.get(f"/{request.match_info['secret']}/{kind}")):
            raise web.HTTPNotFound(text="No episode is running at this address.")
        return session


async def _listen(http: web.Server, config: GatewayConfig) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    try:
        return await loop.create_server(lambda: Deadline(http()), config.host, config.port, backlog=4096)
    except OSError as error:
        raise JobError(f"gateway: cannot listen on {config.host}:{config.port}: {error.strerror}") from None


@web.middleware
async def _kept_alive(request: web.Request, handler: Handler) -> web.StreamResponse:
    """While a reply is late, send what a client skips. That spends the status, so a late error goes in the body."""
    late = web.StreamResponse(headers={"Content-Type": "application/json"})

    async def pad() -> None:
        if not request.content.at_eof():
            return
        with suppress(ConnectionError, Refused):
            match parse_json(await request.read()):
                case {"stream": True}:
                    late.content_type = _EVENTS
            await late.prepare(request)
            while True:
                await late.write(b":\n\n" if late.content_type == _EVENTS else b"\n")
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)

    padding: list[asyncio.Task[None]] = []  # A task for each request would double the cost of a small one.
    timer = asyncio.get_running_loop().call_later(
        _KEEP_ALIVE_SECONDS, lambda: padding.append(asyncio.create_task(pad()))
    )
    try:
        response = await handler(request)
    finally:
        timer.cancel()
        for task in padding:
            task.cancel()
            await asyncio.wait([task])
    if not late.prepared:
        return response
    if late.content_type == _EVENTS and response.status != 200:
        response = wire.stream([parse_json(_body(response))])
    await late.write_eof(_body(response))
    return late


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refusal:
        return _error(request, 400, str(refusal), refusal.code)
    except Fault as fault:
        return _error(request, 503, str(fault), "engine_failed")
    except web.HTTPClientError as error:
        return _error(request, error.status, error.text or error.reason, _code(error))
    except Exception as error:
        log.debug("A request failed.", exc_info=True)
        return _error(request, 500, f"the gateway failed: {error!r}", "gateway_failed")
    finally:
        Deadline.clear(request)


def _body(response: web.StreamResponse) -> bytes:
    assert isinstance(response, web.Response) and isinstance(response.body, bytes)
    return response.body


def _code(error: web.HTTPClientError) -> str:
    return error.reason.lower().replace(" ", "_")


def _error(request: web.Request, status: int, message: str, code: str) -> web.Response:
    shape = messages.error if "/v1/messages" in request.path else chat_completions.error
    return web.json_response(shape(status, message, code), status=status, headers={"x-should-retry": "false"})
