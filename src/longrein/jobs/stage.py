"""Setting up what episodes are played on: the model behind a gateway, sandboxes, and the agent."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from longrein.core.chat import Teacher
from longrein.core.engine import Engine, EngineConfig, Model
from longrein.core.line import Rules
from longrein.core.sandbox import Runtime
from longrein.core.world import Task
from longrein.gateway.server import Gateway
from longrein.jobs.config import Config
from longrein.jobs.model import describe_model, fetch_model
from longrein.rollout.play import play
from longrein.rollout.scheduler import Round, Runner

if TYPE_CHECKING:
    from longrein.gateway.template import ChatTemplate


@dataclass(frozen=True)
class Policy:
    """A model that answers at a gateway."""

    model: Model
    template: "ChatTemplate"
    engine: Engine
    gateway: Gateway


@asynccontextmanager
async def open_policy(config: Config, folder: Path) -> AsyncIterator[Policy]:
    # transformers takes seconds to import, so bad input is refused before it is.
    from longrein.gateway.responder import SamplingResponder
    from longrein.gateway.template import ChatTemplate

    assert isinstance(config.engine, EngineConfig)
    template = await asyncio.to_thread(ChatTemplate, folder, config.rollout.template_args)
    model = describe_model(config, folder, len(template.tokenizer))
    async with config.engine.open(model) as engine:
        gateway = Gateway(SamplingResponder(template, engine, model.context))
        async with gateway.listening(config.gateway):
            yield Policy(model, template, engine, gateway)


def model_to_sample(config: Config) -> Path | None:
    """None where a teacher answers, which needs no model."""
    return None if isinstance(config.engine, Teacher) else fetch_model(config)


@asynccontextmanager
async def open_gateway(config: Config, folder: Path | None) -> AsyncIterator[Gateway]:
    """For a job that does not learn. `folder` is from `model_to_sample`."""
    if isinstance(config.engine, Teacher):
        async with config.engine.open() as teacher, Gateway(teacher).listening(config.gateway) as gateway:
            yield gateway
    else:
        assert folder
        async with open_policy(config, folder) as policy:
            yield policy.gateway


@asynccontextmanager
async def open_runner(config: Config) -> AsyncIterator[tuple[Runtime, Runner]]:
    """The sandboxes, and what plays an episode in them with the agent."""
    async with config.sandbox.open() as runtime, config.agent.ready(runtime) as agent:
        yield runtime, lambda task, line: play(config.env, task, runtime, agent, line)


def training_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    rollout = config.rollout
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens, config.agent.max_calls)
    return Round("train", step, tasks, rollout.group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    val = config.validation
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, config.agent.max_calls, val.top_p)
    return Round("val", step, tasks, val.group_size, rules)
