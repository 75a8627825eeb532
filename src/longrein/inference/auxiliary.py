"""Connecting an environment to its auxiliary models."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from longrein.config.kinds import find_kind
from longrein.config.schema import Config
from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import Request, Responder, Response, Rules
from longrein.core.errors import Fault, InputError, JobError
from longrein.engines.embedded import Embedded
from longrein.inference.policy import model_to_sample, open_responder
from longrein.inference.replay import Replay
from longrein.rollout.config import RolloutConfig

_CACHE = "4GiB"
"""An auxiliary model never sleeps, so it must leave the free memory to the policy and the learner."""


@asynccontextmanager
async def connect(config: Config, model: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
    async with AsyncExitStack() as stack:
        start = partial(stack.enter_async_context, _connect(config, model, place))
        yield _OnDemand(start) if isinstance(config.engine, Replay) and place == "env.user" else await start()


class _OnDemand(Responder):
    """A replay has the simulated user's replies, unless the episode goes on past its record."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Responder]]) -> None:
        self._start = start
        self._started: asyncio.Task[Responder] | None = None

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        self._started = self._started or asyncio.create_task(self._start())
        try:
            responder = await asyncio.shield(self._started)
        except (InputError, JobError) as error:
            raise Fault(f"the stored episode lacks a reply of the user's, and {error}") from error
        return await responder.respond(request, rules, seed)


@asynccontextmanager
async def _connect(config: Config, model: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
    kind = find_kind("engine", model.kind)
    engine = kind.model_validate(model.keys_for(kind) | ({"cache": _CACHE} if kind is Embedded else {}))
    rollout = RolloutConfig(template_args=model.extra)
    config = config.model_copy(update={"model": model.model or config.model, "engine": engine, "rollout": rollout})
    async with AsyncExitStack() as stack:
        try:
            folder = await asyncio.to_thread(model_to_sample, config)
            responder = await stack.enter_async_context(open_responder(config, folder))
        except InputError as error:
            raise InputError(f"{place}.{error}".replace(f"{place}.engine", place, 1)) from None
        yield responder
