"""Connecting an environment to its auxiliary models."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from longrein.config.kinds import find_kind
from longrein.config.schema import Config
from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import Responder
from longrein.core.errors import InputError
from longrein.engines.embedded import Embedded
from longrein.inference.policy import model_to_sample, open_responder
from longrein.rollout.config import RolloutConfig

_CACHE = "4GiB"
"""An auxiliary model never sleeps, so it must leave the free memory to the policy and the learner."""


@asynccontextmanager
async def connect(config: Config, model: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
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
