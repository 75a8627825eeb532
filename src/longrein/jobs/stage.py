"""Setting up what episodes are played on: the model behind a gateway, and sandboxes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from longrein.core.engine import Engine, Model
from longrein.core.line import Rules
from longrein.core.progress import Progress
from longrein.core.sandbox import Runtime
from longrein.core.world import Task
from longrein.gateway.server import Gateway
from longrein.jobs.config import Config
from longrein.jobs.model import describe_model
from longrein.rollout.play import play
from longrein.rollout.scheduler import Round, Scheduler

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

    template = await asyncio.to_thread(ChatTemplate, folder)
    model = describe_model(config, folder, len(template.tokenizer))
    async with config.engine.open(model) as engine:
        gateway = Gateway(SamplingResponder(template, engine, model.context))
        async with gateway.listening(config.gateway):
            yield Policy(model, template, engine, gateway)


def scheduler_for(config: Config, policy: Policy, runtime: Runtime, progress: Progress) -> Scheduler:
    return Scheduler(
        config.rollout, policy.gateway, lambda task, line: play(config.env, task, runtime, config.agent, line), progress
    )


def training_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    rollout = config.rollout
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens, config.agent.max_calls)
    return Round("train", step, tasks, rollout.group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[Task]) -> Round:
    val = config.validation
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, config.agent.max_calls, val.top_p)
    return Round("val", step, tasks, val.group_size, rules)
