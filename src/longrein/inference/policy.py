"""Setting up what answers in episodes: the model behind a gateway, and the rules of each round."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from longrein.config.schema import Config
from longrein.core.chat import ChatBackend, Rules
from longrein.core.engine import Colocation
from longrein.core.world import Task
from longrein.gateway.server import Gateway
from longrein.inference.model import Sampler, fetch_model, open_sampler
from longrein.rollout.scheduler import Round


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
    """None where a teacher answers, which needs no model."""
    return None if isinstance(config.engine, ChatBackend) else fetch_model(config)


@asynccontextmanager
async def open_gateway(config: Config, folder: Path | None, out: Path) -> AsyncIterator[Gateway]:
    """For a job that does not learn. `folder` is from `model_to_sample`, and `out` is the job's own."""
    if isinstance(config.engine, ChatBackend):
        async with config.engine.open() as teacher, Gateway(teacher).listening(config.gateway) as gateway:
            yield gateway
    else:
        assert folder
        async with open_policy(config.model_copy(update={"out": out}), folder) as policy:
            yield policy.gateway


def training_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    rollout = config.rollout
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens, config.agent.max_calls)
    return Round("train", step, tasks, rollout.group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    val = config.validation
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, config.agent.max_calls, val.top_p)
    return Round("val", step, tasks, val.group_size, rules)
