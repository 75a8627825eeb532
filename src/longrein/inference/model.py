"""From the config's `model` to a folder on this machine, and to an engine that samples from it."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from longrein.config.schema import Config
from longrein.core.chat import Responder
from longrein.core.engine import Colocation, Engine, EngineConfig, Model, Sleeper
from longrein.core.errors import InputError
from longrein.inference import hub
from longrein.runs.folder import RunFolder

if TYPE_CHECKING:
    from longrein.gateway.template import ChatTemplate

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192


@dataclass(frozen=True)
class Sampler:
    model: Model
    template: "ChatTemplate"
    engine: Engine
    responder: Responder

    async def sleep(self) -> None:
        """Leave the learner its devices, until the engine's next `update`."""
        if self.model.colocation and isinstance(self.engine, Sleeper):
            await self.engine.sleep()


@asynccontextmanager
async def open_sampler(
    config: Config, folder: Path, lora_rank: int | None = None, colocation: Colocation | None = None
) -> AsyncIterator[Sampler]:
    # transformers takes seconds to import, so bad input is refused before it is.
    from longrein.gateway.responder import SamplingResponder
    from longrein.gateway.template import ChatTemplate

    assert isinstance(config.engine, EngineConfig)
    template = await asyncio.to_thread(ChatTemplate, folder, config.rollout.template_args)
    model = replace(describe_model(config, folder, len(template.tokenizer)), lora_rank=lora_rank, colocation=colocation)
    async with config.engine.open(model) as engine:
        yield Sampler(model, template, engine, SamplingResponder(template, engine, model.context))


def fetch_model(config: Config) -> Path:
    """The hub is asked only for a model that is not in its cache, so a prepared job runs offline."""
    return find_model(config) or _usable(hub.download(str(config.model)))


def find_model(config: Config) -> Path | None:
    """None for a hub name that has not been downloaded."""
    if config.model is None:
        raise InputError("model: must be given, as a hub name, a model folder or a run folder")
    if os.path.isabs(config.model):
        return _usable(Path(config.model))
    return _usable(folder) if (folder := hub.cached(config.model)) else None


def _usable(folder: Path) -> Path:
    """A run folder stands for its latest whole checkpoint."""
    if not folder.is_dir():
        raise InputError(f"model: there is no folder {folder}")
    if (run := RunFolder(folder)).job():
        if (model := run.checkpoints.latest_model()) is None:
            raise InputError(f"model: the run in {folder} has no checkpoint")
        return model
    if not (folder / "config.json").is_file():
        raise InputError(f"model: {folder} has no config.json, so it is neither a model nor a run")
    return folder


def describe_model(config: Config, folder: Path, vocabulary: int) -> Model:
    path = folder / "config.json"
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"model: {path} is not valid JSON: {error}") from None
    data = data.get("text_config") or data
    own, wanted = data.get("max_position_embeddings") or data.get("n_positions"), config.rollout.max_context
    if own and wanted and wanted > own:
        log.warning("rollout.max_context is %d, but the model's context holds %d tokens, so that applies.", wanted, own)
    context = min(filter(None, [own, wanted]), default=_UNSTATED_CONTEXT)
    vocabulary = min(vocabulary, data.get("vocab_size") or vocabulary)
    return Model(
        folder, vocabulary, context, config.device, config.precision, config.out, fp32_lm_head=config.fp32_lm_head
    )
