"""Starting a model that answers: the policy, or an environment's auxiliary model."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import ChatBackend, Request, Responder, Response, Rules
from longrein.core.engine import Engine, EngineConfig, Model, Sleeper
from longrein.core.errors import Fault, InputError, JobError
from longrein.engines.model import ModelSpec

if TYPE_CHECKING:
    from longrein.gateway.template import ChatTemplate
_CACHE = 4 * 1024**3
"""An auxiliary model never sleeps, so it must leave the free memory to the policy and the learner."""
_CONTEXT, _INSTRUCTIONS = 32_768, 4096
"""In tokens. An engine's cache grows to hold one context, and a model's own may take tens of GB."""


@dataclass(frozen=True)
class Policy:
    """The rollout policy: a model, its chat template, and the engine that samples from it."""

    model: Model
    template: "ChatTemplate"
    engine: Engine
    responder: Responder

    async def sleep(self) -> None:
        """Free the devices that the engine shares with the learner, until the engine's next `update`."""
        if self.model.colocation and isinstance(self.engine, Sleeper):
            await self.engine.sleep()


@asynccontextmanager
async def open_policy(spec: ModelSpec, folder: Path, **training: Any) -> AsyncIterator[Policy]:
    """Start the engine on the model in this folder. `training` are the fields of Model that concern a learner."""
    # transformers takes seconds to import, so bad input is refused before it is.
    from longrein.gateway.responder import SamplingResponder

    assert isinstance(spec.engine, EngineConfig)
    template = await asyncio.to_thread(spec.load_template, folder)
    model = replace(spec.describe(folder, len(template.tokenizer)), **training)
    async with spec.engine.open(model) as engine:
        yield Policy(model, template, engine, SamplingResponder(template, engine, model.context))


@asynccontextmanager
async def open_responder(spec: ModelSpec, folder: Path | None) -> AsyncIterator[Responder]:
    """Start the engine or chat backend of a model that is not trained. `folder` is from `fetch_if_sampled`."""
    if isinstance(spec.engine, ChatBackend):
        async with spec.engine.open() as responder:
            yield responder
    else:
        assert folder
        async with open_policy(spec, folder) as policy:
            yield policy.responder


def fetch_auxiliary(policy: ModelSpec, model: AuxiliaryModel) -> tuple[ModelSpec, Path | None]:
    """Return how the model is run beside this policy, and its folder if it is sampled here."""
    engine = model.engine
    if engine.kind == "embedded" and dict(engine)["cache"] is None:
        engine = engine.model_copy(update={"cache": _CACHE})
    name = model.model or policy.name
    spec = replace(policy, name=name, engine=engine, max_context=None, template_args=model.extra, tool_format="auto")
    spec = replace(spec, processor_args=policy.processor_args if name == policy.name else {})
    if (folder := spec.fetch_if_sampled()) is None:
        return spec, None
    # It reads its instructions and an episode, and then replies.
    wanted = max(_CONTEXT, _INSTRUCTIONS + (policy.max_context or 0) + (model.max_tokens or 0))
    return replace(spec, max_context=min(wanted, spec.describe(folder).context)), folder


@asynccontextmanager
async def connect(policy: ModelSpec, model: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
    """Start the model now, so that a mistake in its keys stops the job before its first episode."""
    async with AsyncExitStack() as stack:
        try:
            spec, folder = await asyncio.to_thread(fetch_auxiliary, policy, model)
            responder = await stack.enter_async_context(open_responder(spec, folder))
        except InputError as error:
            raise InputError(f"{place}.{error}".replace(f"{place}.engine", place, 1)) from None
        yield responder


@asynccontextmanager
async def connect_on_demand(policy: ModelSpec, model: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
    """Start the model when it is first asked. A reference solution or a replay may never ask it."""
    async with AsyncExitStack() as stack:
        responder = _OnDemand(lambda: stack.enter_async_context(connect(policy, model, place)))
        try:
            yield responder
        finally:
            await responder.stop_starting()


class _OnDemand(Responder):
    def __init__(self, start: Callable[[], Coroutine[Any, Any, Responder]]) -> None:
        self._start = start
        self._starting: asyncio.Task[Responder] | None = None

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        return await (await self._started()).respond(request, rules, seed)

    async def embed(self, request: Mapping[str, Any]) -> str:
        return await (await self._started()).embed(request)

    async def _started(self) -> Responder:
        self._starting = self._starting or asyncio.create_task(self._start())
        try:
            return await asyncio.shield(self._starting)
        except (InputError, JobError) as error:
            raise Fault(f"the episode needs its reply, and it cannot be started: {error}") from error

    async def stop_starting(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
