"""The `train` job: check the input, set up the parts, run the loop."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longrein.config.schema import Config
from longrein.core.chat import ChatBackend
from longrein.core.errors import InputError
from longrein.inference.model import fetch_model
from longrein.inference.policy import open_policy
from longrein.rollout.scheduler import Scheduler
from longrein.rollout.task_ref import TaskRef
from longrein.runners import open_runner
from longrein.runs.folder import RunFolder
from longrein.runs.inputs import Change, read_inputs
from longrein.runs.trace import Trace
from longrein.runs.trackers import open_trackers, require_trackers
from longrein.system.background import in_own_thread
from longrein.system.extras import require_extra
from longrein.system.progress import Progress
from longrein.tasks.context_check import check_context
from longrein.tasks.inputs import describe_inputs, record_inputs
from longrein.tasks.loading import runnable
from longrein.tasks.mix import check_parts_have_tasks, load_mix
from longrein.training.batches import Batches
from longrein.training.loop import Loop
from longrein.training.records import Records
from longrein.training.resume import check_config_unchanged, check_initial_model
from longrein.training.warm_start import open_teacher, teacher_sessions, warm_start_tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    steps: int
    model: str
    """A folder that transformers loads."""
    val: list[dict[str, float]]
    """`step` and `mean_reward` of each validation."""
    out: str
    tasks_version: str | None
    changes: list[Change]
    """To the tasks or the user's code, while the run was under way."""


async def train(config: Config, progress: Progress) -> Trained:
    if isinstance(config.engine, ChatBackend):
        raise InputError(
            f"engine.kind: {config.engine.kind} does not sample from the model, so it serves `eval` and not `train`. "
            "To learn from it, name it as learner.warm_start.engine."
        )
    train_tasks = load_mix(config, "train")
    val_tasks = load_mix(config, "val", config.validation.limit)
    check_parts_have_tasks(config, train_tasks)
    if not train_tasks:
        raise InputError("env.train: there is no task to train on")
    warm_start_tasks(config, train_tasks)
    run = RunFolder(config.out)
    if config.learner.lora:
        require_extra("lora", "peft", "learner.lora")
    require_trackers(config.tracking)
    needs_initial = config.learner.lora or config.learner.kl
    initial = fetch_model(config) if needs_initial or not run.checkpoints.latest() else None

    with run.writing("train") as database:
        if database.has_metrics():  # a run that never got going binds nothing
            check_config_unchanged(run, config)
        if initial and needs_initial:
            check_initial_model(run, initial)
        run.write_config(config.written())
        counted = config.learner.over(len(train_tasks), config.rollout.tasks_per_step)
        config = config.model_copy(update={"learner": counted})
        await in_own_thread(run.checkpoints.recover, counted.steps)
        with open_trackers(config.tracking, run.path, config.written()) as track:
            records = Records(config, run, database, progress, track=track)
            await _run(config, train_tasks, val_tasks, initial, records)
            await records.prune_and_plot(at_end=True)
        last = run.checkpoints.latest()
        assert last
        val = [{"step": step, "mean_reward": reward} for step, reward in database.metric("val_reward").items()]
        inputs = read_inputs(run.path)
        version, changes = (inputs.tasks_version, inputs.changes) if inputs else (None, [])
        return Trained(last.step, str(last.model), val, str(run.path), version, changes)


async def _run(
    config: Config, train_tasks: Sequence[TaskRef], val_tasks: Sequence[TaskRef], initial: Path | None, records: Records
) -> None:
    run, progress = records.run, records.progress
    checkpoint = run.checkpoints.latest()
    start, lora = checkpoint.step if checkpoint else 0, config.learner.lora
    folder = checkpoint.model if checkpoint and not lora else initial
    assert folder
    if start >= config.learner.steps and (not val_tasks or records.has_validation(start)):
        log.info("The run in %s has taken its %d steps. Raise learner.steps to go on.", run.path, start)
        return
    if checkpoint:
        log.info("Resuming %s after step %d.", run.path, start)
    records.database.supersede_after(start)
    record_inputs(run.path, records.database, describe_inputs(config, {"train": train_tasks, "val": val_tasks}), start)

    async with open_teacher(config, start) as teacher, open_runner(config) as runner:
        train_tasks = runnable(await runner.prepare(train_tasks, progress))
        val_tasks = runnable(await runner.prepare(val_tasks, progress))
        check_parts_have_tasks(config, train_tasks)
        log.info("Training %s on %d tasks, with %d held out.", config.model, len(train_tasks), len(val_tasks))
        from longrein.training.learners import colocation, open_learner  # imports torch

        async with open_policy(config, folder, lora.rank if lora else None, colocation(config, folder)) as policy:
            check_context(config, [*train_tasks, *val_tasks], policy.responder)
            scheduler = Scheduler(config.rollout, policy.gateway, runner.play, progress)
            teacher_scheduler = (
                Scheduler(config.rollout, teacher_sessions(teacher, policy), runner.play, progress) if teacher else None
            )
            batches = Batches(config, train_tasks, scheduler, teacher_scheduler)
            async with open_learner(config, policy.model, start, initial) as learner:
                if checkpoint:
                    await in_own_thread(learner.restore, checkpoint.optimizer, checkpoint.adapter)
                if learner.why_no_tree:
                    log.info("Training on whole sequences, not on a token tree: %s.", learner.why_no_tree)
                records.trace = Trace(run.new_trace()) if config.trace else None
                await Loop(config, batches, val_tasks, policy, learner, records).run(start)
