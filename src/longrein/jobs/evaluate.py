"""The `eval` job plays the `val` tasks without training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain

from longrein.config.schema import Config
from longrein.core.episode import Departure, Episode, Group
from longrein.core.errors import InputError, JobError
from longrein.engines.reference import Reference
from longrein.engines.replay import Replay
from longrein.envs.loading import runnable
from longrein.jobs.inputs import describe_inputs, differences
from longrein.jobs.resume import check_config_unchanged, fingerprint
from longrein.jobs.rounds import open_gateway, open_graders, rollout_setup, validation_round
from longrein.rollout.broken_code import BrokenCodeCheck
from longrein.rollout.mix import by_part, check_context, load_mix
from longrein.rollout.scheduler import Round, Scheduler
from longrein.rollout.scores import Scores, Sharing, prompt_sharing, score
from longrein.rollout.uncertainty import Interval, mean_interval
from longrein.runs.database import Database
from longrein.runs.folder import UNFINISHED, RunFolder
from longrein.runs.inputs import Inputs, read_inputs, write_inputs
from longrein.system.running import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskScore:
    task: str
    episodes: int
    void: int
    passed: int
    mean_reward: float | None


@dataclass(frozen=True)
class EvalResult(Scores):
    out: str
    mix: dict[str, Scores]
    mean_reward_interval: Interval | None
    pass_at_k_interval: Interval | None
    tasks: list[TaskScore]
    tasks_version: str | None
    prompt_sharing: Sharing | None
    """None if the engine has no tokens."""
    departures: list[Departure] | None = None
    """In a replay, each episode that was not as its record."""


async def evaluate(config: Config, progress: Progress) -> EvalResult:
    tasks = load_mix(config.parts, "val", config.validation.limit)
    if not tasks:
        raise InputError("env.val: there is no task to evaluate on")
    if replay := config.engine.pinned() if isinstance(config.engine, Replay) else None:
        config = config.model_copy(update={"engine": replay})
        tasks = replay.recorded(tasks)
    folder = config.policy.fetch_if_sampled()
    inputs = describe_inputs(config, {"val": tasks})
    with _open_eval_folder(config, inputs, fingerprint(folder) if folder else "") as (run, database):
        async with open_graders(config) as graders, config.rollout.runner.open(rollout_setup(config)) as runner:
            tasks = runnable(await runner.prepare(tasks, progress))
            async with open_gateway(config, folder, run.path) as gateway, Reference().open() as reference:
                round = validation_round(config, 0, tasks)
                if replay:
                    round = replay.round_of(round)
                else:
                    check_context(config.parts, tasks, gateway.responder)
                check = BrokenCodeCheck(gateway.answered_by(reference), runner.play, graders, database.has_grades)
                scheduler = Scheduler(config.rollout, gateway, runner.play, progress, check, graders)
                finished = _finished_episodes(database, round)
                groups = await scheduler.play(round, finished=finished, on_episode=lambda e: database.add(0, [e], {}))
        scheduler.check_voids(groups)
    decode = gateway.responder.decode
    result = _summarize(config, run, groups, inputs, prompt_sharing(chain(*groups), decode) if decode else None)
    departures = [episode.departure for episode in chain(*groups) if episode.departure]
    return replace(result, departures=departures) if replay else result


@contextmanager
def _open_eval_folder(config: Config, inputs: Inputs, weights: str) -> Iterator[tuple[RunFolder, Database]]:
    """Open the folder of an unfinished eval with the same config, weights, tasks and code, or else a new one."""
    with ExitStack() as stack:
        for mark in sorted(config.out.glob(f"eval-*/{UNFINISHED}"), reverse=True):
            with suppress(InputError, JobError, FileNotFoundError):  # another config's, or still running
                if mark.read_text() == weights:
                    check_config_unchanged(run := RunFolder(mark.parent), config)
                    if changed := "; ".join(differences(read_inputs(run.path) or inputs, inputs)):
                        log.warning("The unfinished eval in %s is not resumed: %s.", run.path, changed)
                        continue
                    database = stack.enter_context(run.writing("eval"))
                    break
        else:
            run = RunFolder(config.out).new_subfolder("eval")
            database = stack.enter_context(run.writing("eval"))
        run.write_config(config.written())
        write_inputs(run.path, inputs)
        (run.path / UNFINISHED).write_text(weights)
        yield run, database
        (run.path / UNFINISHED).unlink()


def _finished_episodes(database: Database, round: Round) -> list[Episode]:
    """Load the episodes of this round that an interrupted eval has stored. Void ones are played again."""
    database.supersede_except([str(task.id) for task in round.tasks])
    if played := list(database.episodes()):
        log.info("Resuming an eval that has played %d episodes.", len(played))
    return played


def _task_score(group: Group) -> TaskScore:
    scores = score([group])
    return TaskScore(group[0].task, len(group), scores.void, sum(e.passed for e in group), scores.mean_reward)


def _summarize(
    config: Config, run: RunFolder, groups: Sequence[Group], inputs: Inputs, sharing: Sharing | None
) -> EvalResult:
    rewards = [[episode.reward for episode in group if episode.reward is not None] for group in groups]
    tasks = list(map(_task_score, groups))
    return EvalResult(
        **asdict(score(groups)),
        out=str(run.path),
        mix={name: score(part) for name, part in by_part(config.mix, groups).items()},
        mean_reward_interval=mean_interval(list(filter(None, rewards))),
        pass_at_k_interval=mean_interval([[task.passed > 0] for task in tasks if task.mean_reward is not None]),
        tasks=tasks,
        tasks_version=inputs.tasks_version,
        prompt_sharing=sharing,
    )
