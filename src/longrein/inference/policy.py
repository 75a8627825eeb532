"""Setting up what answers an agent's calls: a model or a chat backend, behind a gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from longrein.config.schema import Config
from longrein.core.chat import ChatBackend, Responder
from longrein.core.engine import Colocation
from longrein.gateway.server import Gateway
from longrein.inference.model import Sampler, fetch_model, open_sampler


@dataclass(frozen=True)
class Policy(Sampler):
    """A model that answers at a gateway."""

    gateway: Gateway


@asynccontextmanager
async def open_policy(
    config: Config, folder: Path, lora_rank: int | None = None, colocation: Colocation | None = None
) -> AsyncIterator[Policy]:
    async with (
        open_sampler(config, folder, lora_rank, colocation) as sampler,
        Gateway(sampler.responder).listening(config.gateway) as gateway,
    ):
        yield Policy(**vars(sampler), gateway=gateway)


def model_to_sample(config: Config) -> Path | None:
    """None where a chat backend answers, which needs no model."""
    return None if isinstance(config.engine, ChatBackend) else fetch_model(config)


@asynccontextmanager
async def open_responder(config: Config, folder: Path | None) -> AsyncIterator[Responder]:
    """For a model that is not trained. `folder` is from `model_to_sample`."""
    if isinstance(config.engine, ChatBackend):
        async with config.engine.open() as responder:
            yield responder
    else:
        assert folder
        async with open_sampler(config, folder) as sampler:
            yield sampler.responder


@asynccontextmanager
async def open_gateway(config: Config, folder: Path | None, out: Path) -> AsyncIterator[Gateway]:
    """`out` is the job's own folder."""
    async with (
        open_responder(config.model_copy(update={"out": out}), folder) as responder,
        Gateway(responder).listening(config.gateway) as gateway,
    ):
        yield gateway
