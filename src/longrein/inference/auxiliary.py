"""Connecting an environment to the other models that it talks to."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from pydantic import ByteSize

from longrein.config.schema import Config
from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import Responder
from longrein.core.errors import InputError
from longrein.engines.bedrock import open_bedrock
from longrein.engines.embedded import Embedded
from longrein.engines.openai import OpenAI
from longrein.inference.model import fetch_model, open_sampler
from longrein.rollout.config import RolloutConfig

_CACHE = ByteSize(4 * 1024**3)
"""A speaker never sleeps, so it must not take the free memory, which the policy and the learner need."""


@asynccontextmanager
async def connect(config: Config, speaker: AuxiliaryModel, place: str) -> AsyncIterator[Responder]:
    async with AsyncExitStack() as stack:
        if speaker.kind == "bedrock":
            responder = stack.enter_context(open_bedrock(speaker, place))
        elif speaker.kind == "openai":
            api = OpenAI(**speaker.model_dump(include=set(OpenAI.model_fields)))
            responder = await stack.enter_async_context(api.open(place))
        else:
            own = {"model": speaker.model or config.model, "rollout": RolloutConfig(template_args=speaker.extra)}
            frozen = config.model_copy(update={**own, "engine": Embedded(cache=_CACHE)})
            try:
                folder = await asyncio.to_thread(fetch_model, frozen)
            except InputError as error:
                raise InputError(f"{place}.{error}") from None
            responder = (await stack.enter_async_context(open_sampler(frozen, folder))).responder
        yield responder
