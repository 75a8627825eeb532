"""An agent's calls to other models than the policy. They are passed on and stored, and never trained on."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from aiohttp import web
from pydantic import BaseModel

from longrein.core.agent import POLICY, Agent
from longrein.core.auxiliary import AgentModel, Connect
from longrein.core.chat import Request, Responder, Response, Rules
from longrein.core.episode import OtherCall
from longrein.core.errors import Fault, InputError
from longrein.core.session import Refused, derive_seed
from longrein.core.settings import as_list
from longrein.gateway.dialects import wire
from longrein.gateway.dialects.wire import Json
from longrein.gateway.limits import warn_ignored
from longrein.gateway.session import RecordingSession
from longrein.system.retries import ApiFault

T = TypeVar("T")

_MOST_TOKENS = 4096
"""The limit on a reply where neither the config nor the request has one, and the model's kind needs one."""
_BAD_REQUEST = (400, 413, 422)
"""The policy may have written what the other model refuses, so these statuses are no outage."""
_SAME_IN_CHAT = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "response_format")
_EXAMPLE = "{kind: openai, base_url: URL}"


@dataclass(frozen=True)
class OtherModel:
    name: str
    settings: AgentModel
    responder: Responder


class AgentModels:
    """Tells which model answers under each name that one agent asks for, over the whole job."""

    def __init__(self, agent: Agent, others: Mapping[str, OtherModel]) -> None:
        self._others = others
        self._is_checked = agent.is_users_own
        self._known = {POLICY, *agent.models}
        self._for_policy = set(agent.models) - set(others)

    @classmethod
    @asynccontextmanager
    async def open(cls, agent: Agent, connect: Connect) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            others = {
                name: OtherModel(name, model, await stack.enter_async_context(connect(model, f"agent.models.{name}")))
                for name, model in agent.models.items()
                if model != POLICY
            }
            yield cls(agent, others)

    def find(self, name: str, embeds: bool) -> OtherModel | None:
        """None stands for the policy. Raises InputError if the config leaves it open who should answer."""
        if name in self._others or not self._is_checked:
            return self._others.get(name)
        if embeds:
            raise InputError(
                f"agent.models: the agent asks {name!r:.100} for embeddings, which the policy does not give. "
                f"Say where those calls go, as in `models: {{{name:.100}: {_EXAMPLE}}}`"
            )
        names = sorted(self._for_policy | {name})
        if len(names) > 1 and (unknown := [each for each in names if each not in self._known]):
            raise InputError(
                f"agent.models: the agent uses the models {', '.join(map(repr, names)):.500}, and the config does not "
                f"say who answers as {', '.join(map(repr, unknown)):.500}. Give each name the value `policy` to train "
                f"on its calls, or another model such as {_EXAMPLE}"
            )
        self._for_policy.add(name)
        return None


class Relay:
    """Stands in for the session during one request that goes to another model."""

    def __init__(self, session: RecordingSession, model: OtherModel, data: Json) -> None:
        self._session = session
        self._model = model
        self.endpoint = replace(session.endpoint, model=model.name)
        self.stored = session.stored
        self.sees_images = model.responder.sees_images
        self.data, self._fields = _split(data)

    async def answer(self, request: Request) -> Response:
        settings, fields = self._model.settings, dict(self._fields)
        if settings.temperature is not None:
            fields["temperature"] = settings.temperature
        if settings.kind != "openai":
            for name in fields.keys() - {"temperature", "top_p"}:
                warn_ignored(name, f"It does not reach {self._model.name}, which is not of the kind openai.")
        most = settings.max_tokens or request.max_tokens
        temperature = fields.setdefault("temperature", None)
        seed = derive_seed(self._session.rules.seed, self._model.name, len(self._session.other_calls))
        rules = Rules(seed, 1.0 if temperature is None else temperature, most or _MOST_TOKENS)
        rules = replace(rules, top_p=fields.get("top_p", 1.0))
        request = replace(request, fields=fields if most else {**fields, "max_tokens": None})
        if reply := self._session.responder.recorded_reply(self._model.name, request):
            response = Response.without_tokens(request, reply)
        else:
            response = await self._pass_on(self._model.responder.respond, request, rules, seed)
        self._record("chat", [*request.messages, response.message])
        return response

    async def embed(self, data: Json) -> web.Response:
        answer = await self._pass_on(self._model.responder.embed, data)
        self._record("embeddings", [{"role": "user", "content": str(each)} for each in as_list(data.get("input"))])
        return web.Response(text=answer, content_type="application/json")

    async def count_tokens(self, request: Request) -> int:
        await self._model.responder.check_images(request)
        return self._model.responder.count_tokens(request)

    async def _pass_on(self, send: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        async def ask() -> T:
            try:
                return await send(*arguments)
            except Fault as fault:
                cause = f"agent.models.{self._model.name} failed: {fault}"
                is_refusal = isinstance(fault, ApiFault) and fault.status in _BAD_REQUEST
                raise (Refused if is_refusal else Fault)(cause) from None

        return await self._session.wait_for_other_model(ask)

    def _record(self, kind: str, messages: list[Any]) -> None:
        self._session.other_calls.append(OtherCall(len(self._session.calls), self._model.name, kind, messages))


class _Sampling(BaseModel):
    temperature: float | None = None
    top_p: float | None = None


def _split(data: Json) -> tuple[Json, Json]:
    """Take out of a request what the policy would ignore. Give the rest, and those as fields of Chat Completions."""
    rest = {name: value for name, value in data.items() if value is not None}
    fields = {name: rest.pop(name) for name in (*_SAME_IN_CHAT, "reasoning_effort") if name in rest}
    fields |= wire.read(_Sampling, fields).model_dump(exclude_none=True)
    match rest.get("tool_choice"):
        case "required" | {"type": "any"}:
            fields["tool_choice"] = "required"
        case {"function": {"name": name}} | {"type": "function" | "tool", "name": name}:
            fields["tool_choice"] = {"type": "function", "function": {"name": name}}
    if "tool_choice" in fields:
        del rest["tool_choice"]
    for holder in ("text", "output_config", "reasoning"):
        if isinstance(rest.get(holder), dict):
            rest[holder] = dict(rest[holder])
            if effort := rest[holder].pop("effort", None):
                fields["reasoning_effort"] = effort
            if wanted := rest[holder].pop("format", None):
                fields["response_format"] = _response_format(wanted)
    return rest, fields


def _response_format(wanted: Any) -> Any:
    match wanted:
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": {"name": "output", **schema}}
    return wanted
