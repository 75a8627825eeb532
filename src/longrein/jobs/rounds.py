"""What the jobs share to play episodes: a runner, a gateway, and the rules of a step's or a validation's round."""

import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longrein.config.schema import Config, load_config
from longrein.core.chat import Responder, Rules
from longrein.engines.policy import connect, connect_on_demand, open_responder
from longrein.gateway.other_models import AgentModels
from longrein.gateway.server import Gateway
from longrein.rollout.grading import GroupGraders
from longrein.rollout.mix import TaskRef
from longrein.rollout.runner import RolloutSetup
from longrein.rollout.scheduler import Round
from longrein.system.yaml_text import dump


def rollout_setup(config: Config) -> RolloutSetup:
    warm_start = config.learner.warm_start
    has_no_model = config.engine.kind in ("reference", "replay")
    return RolloutSetup(
        config.parts,
        partial(connect_on_demand if has_no_model else connect, config.policy),
        partial(connect_on_demand, config.policy),
        config.out,
        config.gateway.is_private,
        plays_references="reference" in (config.engine.kind, warm_start and warm_start.engine.kind),
        remake=partial(_setup_from, config.with_secrets()),
    )


def _setup_from(written: Mapping[str, Any]) -> RolloutSetup:
    """The config is loaded as from a file, so its variables are those of the machine that this runs on."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(dump(written), encoding="utf-8")
        return rollout_setup(load_config(path))


@asynccontextmanager
async def listening(config: Config, responder: Responder) -> AsyncIterator[Gateway]:
    """Start a gateway for this policy, with the other models that the config's agents ask."""
    connect_other = rollout_setup(config).connect
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        models = {part.name: await enter(AgentModels.open(part.agent, connect_other)) for part in config.parts}
        yield await enter(Gateway(responder, models).listening(config.gateway))


def open_graders(config: Config) -> AbstractAsyncContextManager[GroupGraders]:
    return GroupGraders.open(config.parts, rollout_setup(config).connect)


@asynccontextmanager
async def open_gateway(config: Config, folder: Path | None, out: Path) -> AsyncIterator[Gateway]:
    """Start a gateway for a model that is not trained. `out` is the job's own folder."""
    with reproducibly(config) if folder else nullcontext():
        async with (
            open_responder(replace(config.policy, out=out), folder) as responder,
            listening(config, responder) as gateway,
        ):
            yield gateway


def reproducibly(config: Config) -> AbstractContextManager[None]:
    """If episodes are played one at a time, keep the load and the caches from changing how models round."""
    if not config.rollout.is_reproducible:
        return nullcontext()
    from longrein.models.device import process_threads  # imports torch

    return process_threads().fixed()


def training_round(config: Config, step: int, tasks: Sequence[TaskRef], group_size: int) -> Round:
    """`tasks` are those of this step."""
    rollout, progress = config.rollout, (step, config.learner.steps)
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens, progress=progress)
    return Round("train", step, tasks, group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[TaskRef]) -> Round:
    val, progress = config.validation, (step, config.learner.steps)
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, top_p=val.top_p, progress=progress)
    return Round("val", step, tasks, val.group_size, rules)
