"""The `eval` job: play the `val` tasks without learning."""

from dataclasses import asdict, dataclass

from longrein.core.errors import InputError
from longrein.core.progress import Progress
from longrein.jobs.config import Config
from longrein.jobs.model import fetch_model
from longrein.jobs.stage import open_policy, scheduler_for, validation_round
from longrein.jobs.tasks import load_tasks, prepare_tasks
from longrein.rollout.scores import Scores, score
from longrein.runs.folder import RunFolder


@dataclass(frozen=True)
class Evaluated(Scores):
    out: str


async def evaluate(config: Config, progress: Progress) -> Evaluated:
    tasks = load_tasks(config.env, "val")[: config.validation.limit]
    if not tasks:
        raise InputError("env.val: there is no task to evaluate on")
    folder = fetch_model(config)
    run = RunFolder(config.out).beside("eval")
    with run.writing("eval") as database:
        run.write_config(config.written())
        async with config.sandbox.open() as runtime:
            tasks = await prepare_tasks(config.env, tasks, runtime, progress)
            async with open_policy(config, folder) as policy:
                scheduler = scheduler_for(config, policy, runtime, progress)
                groups = await scheduler.play(validation_round(config, 0, tasks))
        database.add(0, [episode for group in groups for episode in group], {})
        scheduler.account_for_voids(groups)
    return Evaluated(**asdict(score(groups)), out=str(run.path))
