"""Fetch and build all that a run needs, so that it can run offline."""

import asyncio
from dataclasses import dataclass

from longrein.core.errors import InputError
from longrein.core.progress import Progress
from longrein.jobs.config import Config
from longrein.jobs.mix import load_mix
from longrein.jobs.players import open_players
from longrein.jobs.stage import model_to_sample
from longrein.jobs.tasks import runnable


@dataclass(frozen=True)
class Prepared:
    tasks: int
    """How many are ready."""
    failed: list[str]
    """The ids of the tasks whose images could not be fetched or built."""
    model: str | None
    """The model's folder."""


async def prepare(config: Config, progress: Progress) -> Prepared:
    tasks = [*load_mix(config, "train"), *load_mix(config, "val")]
    if not tasks:
        raise InputError("there is no task to prepare: set env.train or env.val, or loosen the filters")
    async with open_players(config) as players:
        # The model comes first, since a wrong name should not wait for an hour of builds.
        model = await asyncio.to_thread(model_to_sample, config) if config.model else None
        ready = runnable(await players.prepare_each(tasks, progress))
    kept = {id(task) for task in ready}
    return Prepared(len(ready), [task.id for task in tasks if id(task) not in kept], str(model) if model else None)
