"""The `train` job checks the input, starts each component, and runs the loop in `loop.py`."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from longrein.algorithms.config import Algorithm
from longrein.config.schema import Config
from longrein.core.chat import ChatBackend
from longrein.core.engine import EngineConfig
from longrein.core.errors import InputError
from longrein.core.loss import teacher_of
from longrein.engines.policy import open_policy
from longrein.engines.reference import Reference
from longrein.envs.loading import matches, runnable
from longrein.jobs.inputs import describe_inputs
from longrein.jobs.rounds import listening, open_graders, reproducibly, rollout_setup
from longrein.jobs.train.bookmarks import read_bookmarks
from longrein.jobs.train.branching import Branching
from longrein.jobs.train.demonstrations import read_demonstrations
from longrein.jobs.train.logprob_check import check_logprobs
from longrein.jobs.train.loop import Loop, Stage
from longrein.jobs.train.records import Records
from longrein.jobs.train.rl import RlStage
from longrein.jobs.train.start import Start, find_model, prepare_start
from longrein.rollout.broken_code import BrokenCodeCheck
from longrein.rollout.mix import TaskRef, check_context, check_parts_have_tasks, load_mix
from longrein.rollout.scheduler import Scheduler
from longrein.runs.best import best_checkpoint
from longrein.runs.folder import RunFolder
from longrein.runs.inputs import Change, read_inputs
from longrein.runs.trackers import Trace, open_trackers, require_trackers
from longrein.system.background import in_own_thread
from longrein.system.extras import require_extra
from longrein.system.running import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Best:
    step: int
    model: str
    mean_reward: float


@dataclass(frozen=True)
class TrainResult:
    steps: int
    model: str
    """The folder of the trained model, which transformers can load."""
    best: Best | None
    """The checkpoint with the best held-out reward. It is None if no checkpoint has one."""
    val: list[dict[str, float]]
    """The `step` and the `mean_reward` of each validation."""
    out: str
    tasks_version: str | None
    changes: list[Change]
    """The changes to the config, the tasks or the user's code that were found when the run was resumed."""


async def train(config: Config, progress: Progress) -> TrainResult:
    """Train a new run in `config.out`, or resume the one that is there."""
    train_tasks, val_tasks = _check_input(config)
    run = RunFolder(config.out)
    if not run.checkpoints.latest():  # A wrong name should leave no folder behind.
        find_model(run, config.policy)

    with run.writing("train") as database:
        start = await prepare_start(config, run, database, len(train_tasks))
        records = Records(start.config, run, database, progress)
        if start.step >= start.config.learner.steps and (not val_tasks or records.has_validation(start.step)):
            log.info("The run in %s has taken its %d steps. Raise learner.steps to go on.", run.path, start.step)
        else:
            with open_trackers(config.tracking, run.path, start.given.written()) as records.track:
                await _set_up_and_run(start, train_tasks, val_tasks, records)
        await records.prune_and_plot(at_end=True)
        return _result(records)


def _result(records: Records) -> TrainResult:
    run, rewards = records.run, records.database.metric("val_reward")
    last, inputs = run.checkpoints.latest(), read_inputs(run.path)
    assert last
    found = best_checkpoint(run, records.database)
    best = Best(found.step, str(found.model), rewards[found.step]) if found else None
    val = [{"step": step, "mean_reward": reward} for step, reward in rewards.items()]
    version, changes = (inputs.tasks_version, inputs.changes) if inputs else (None, [])
    return TrainResult(last.step, str(last.model), best, val, str(run.path), version, changes)


def _check_input(config: Config) -> tuple[list[TaskRef], list[TaskRef]]:
    """Find the mistakes that need no model to show. Return the training tasks and the validation tasks."""
    if isinstance(config.engine, ChatBackend):
        raise InputError(
            f"engine.kind: {config.engine.kind} does not sample from the model, so it serves `eval` and not `train`. "
            "To learn from it, name it as learner.warm_start.engine."
        )
    train_tasks = load_mix(config.parts, "train")
    val_tasks = load_mix(config.parts, "val", config.validation.limit)
    check_parts_have_tasks(config.mix, train_tasks)
    if not train_tasks:
        raise InputError("env.train: there is no task to train on")
    _warm_start_tasks(config, train_tasks)
    if config.learner.lora:
        require_extra("lora", "peft", "learner.lora")
    require_trackers(config.tracking)
    return train_tasks, val_tasks


def _warm_start_tasks(config: Config, tasks: Sequence[TaskRef]) -> list[TaskRef]:
    """Select the tasks that the teacher demonstrates. Raises InputError if there is none."""
    only = config.learner.warm_start.only if config.learner.warm_start else ()
    wanted = set[str]().union(*matches(only, [str(task.id) for task in tasks]).values())
    if not (selected := [task for task in tasks if task.weight and (not only or str(task.id) in wanted)]):
        raise InputError("learner.warm_start.only: it matches no task of env.train that can run")
    return selected


async def _set_up_and_run(
    start: Start, loaded: Sequence[TaskRef], val_tasks: Sequence[TaskRef], records: Records
) -> None:
    """Start the runner, the engine, the gateway and the learner, and run the loop from the latest checkpoint."""
    config, checkpoint, run, progress = start.config, start.checkpoint, records.run, records.progress
    algorithm, lora = Algorithm(config.algorithm), config.learner.lora
    folder = checkpoint.model if checkpoint and not lora else start.initial
    assert folder
    inputs = describe_inputs(config, {"train": loaded, "val": val_tasks})
    if checkpoint:
        log.info("Resuming %s after step %d.", run.path, start.step)
    else:
        start.record(run, records.database, inputs)

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        warm_start = config.learner.warm_start if start.step < config.learner.warm_steps else None
        demonstrations = []
        if warm_start and warm_start.data:
            held_out = load_mix(config.parts, "val") if config.validation.limit else val_tasks
            sees_images = await in_own_thread(config.policy.sees_images, folder)
            demonstrations = read_demonstrations(warm_start.data, loaded, held_out, sees_images)
        backend = await enter(warm_start.engine.open()) if warm_start and not demonstrations else None
        graders = await enter(open_graders(config))
        runner = await enter(config.rollout.runner.open(rollout_setup(config)))
        train_tasks = runnable(await runner.prepare(loaded, progress))
        val_tasks = runnable(await runner.prepare(val_tasks, progress))
        check_parts_have_tasks(config.mix, train_tasks)
        bookmarks = read_bookmarks(run, train_tasks, loaded)
        log.info("Training %s on %d tasks, with %d held out.", start.given.model, len(train_tasks), len(val_tasks))
        # These import torch and transformers, which takes seconds, so they wait until the tasks are known to run.
        from longrein.gateway.responder import DemonstrationResponder
        from longrein.jobs.memory import colocation
        from longrein.jobs.train.sft import SftFromFiles, SftFromTeacher
        from longrein.jobs.train.teacher import check_embedded, fetch_teacher, open_servers
        from longrein.learner.starting import open_learner
        from longrein.models.device import describe

        log.info("The device is %s.", await in_own_thread(describe, config.device, config.precision))
        stack.enter_context(reproducibly(config))
        teacher = teacher_of(algorithm.loss)
        teacher_folder = await in_own_thread(fetch_teacher, config.policy, teacher)
        shared = await in_own_thread(colocation, config, folder, teacher_folder)
        adapter = {"lora_rank": lora.rank, "lora_targets": lora.targets} if lora else {}
        policy = await enter(open_policy(config.policy, folder, colocation=shared, **adapter))
        gateway = await enter(listening(config, policy.responder))
        check_context(config.parts, [*train_tasks, *val_tasks], policy.responder)
        references = gateway.answered_by(await enter(Reference().open()))
        check = BrokenCodeCheck(references, runner.play, graders, records.database.has_grades, first_step=1)
        scheduler_of = partial(
            Scheduler, config.rollout, play=runner.play, progress=progress, check=check, graders=graders
        )

        sft: Stage | None = None
        if warm_start and backend:
            sessions = gateway.answered_by(DemonstrationResponder(policy.template, backend, policy.model.context))
            tasks = _warm_start_tasks(config, train_tasks)
            sft = SftFromTeacher(config, algorithm, tasks, scheduler_of(sessions), warm_start.group_size, bookmarks.sft)
        elif warm_start:
            template, context = policy.template, policy.model.context
            sft = SftFromFiles(config, demonstrations, template, context, warm_start.group_size, bookmarks.sft)
            await in_own_thread(sft.check)
        servers = await enter(open_servers(teacher, policy)) if teacher and teacher.urls else None
        if teacher_folder:
            check_embedded(config.policy, teacher_folder, policy)

        assert isinstance(config.engine, EngineConfig)
        reference = start.initial if "ref_logprobs" in algorithm.loss.needs else None
        arguments = config.learner, policy.model, config.seed, reference, teacher_folder
        learner = await enter(open_learner(*arguments, broadcasts=config.engine.broadcasts))
        if checkpoint:
            await in_own_thread(learner.restore, checkpoint.optimizer, checkpoint.adapter)
        if start.ends_warm_start:
            await in_own_thread(learner.reset_optimizer)
        if learner.why_no_tree:
            log.info("Training on whole sequences, not on a token tree: %s.", learner.why_no_tree)
        await policy.engine.update(learner.weights(start.step))
        await check_logprobs(config, policy, learner, start.step)
        if checkpoint:  # Only now, so that a change with which the run cannot start leaves no trace.
            start.record(run, records.database, inputs)

        records.trace = Trace(run.new_trace()) if config.trace else None
        scheduler = scheduler_of(gateway)
        branching = None
        if algorithm.branch.kind != "none":
            as_policy = DemonstrationResponder(policy.template, references.responder, policy.model.context)
            branching = Branching(algorithm.branch, records.database, scheduler, gateway.answered_by(as_policy))
        rl = RlStage(
            config, algorithm, train_tasks, scheduler, records.database, learner, servers, bookmarks.rl, branching
        )
        await Loop(config, sft, await enter(rl), scheduler, val_tasks, policy, learner, records).run(start.step)
