"""The `eval` job: play the `val` tasks without learning."""

from dataclasses import asdict, dataclass

from longrein.core.errors import InputError
from longrein.core.progress import Progress
from longrein.jobs.config import Config
from longrein.jobs.fit import refuse_overlong
from longrein.jobs.mix import by_part, load_mix
from longrein.jobs.players import open_players
from longrein.jobs.stage import model_to_sample, open_gateway, validation_round
from longrein.jobs.tasks import runnable
from longrein.rollout.scheduler import Scheduler
from longrein.rollout.scores import Scores, score
from longrein.runs.folder import RunFolder


@dataclass(frozen=True)
class Evaluated(Scores):
    out: str
    mix: dict[str, Scores]


async def evaluate(config: Config, progress: Progress) -> Evaluated:
    tasks = load_mix(config, "val", config.validation.limit)
    if not tasks:
        raise InputError("env.val: there is no task to evaluate on")
    folder = model_to_sample(config)
    run = RunFolder(config.out).beside("eval")
    with run.writing("eval") as database:
        run.write_config(config.written())
        async with open_players(config) as players:
            tasks = runnable(await players.prepare_each(tasks, progress))
            async with open_gateway(config, folder, run.path) as gateway:
                refuse_overlong(config, tasks, gateway.responder)
                scheduler = Scheduler(config.rollout, gateway, players.play, progress)
                groups = await scheduler.play(validation_round(config, 0, tasks))
        database.add(0, [episode for group in groups for episode in group], {})
        scheduler.account_for_voids(groups)
    parts = {name: score(own) for name, own in by_part(config, groups).items()}
    return Evaluated(**asdict(score(groups)), out=str(run.path), mix=parts)
