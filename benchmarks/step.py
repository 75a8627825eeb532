"""One GRPO step on the starter's prompts: `longrein train`, beside TRL's GRPOTrainer.

Each samples 8 replies of up to 32 tokens to the same 8 prompts, and trains on all of them. Ours also runs each reply
in a sandbox, grades it there, and stores it. TRL's rewards are random numbers.
"""

import random
import tempfile
from contextlib import suppress

from benchmarks.race import Contestant, race
from benchmarks.workload import model, overrides, precision
from longrein.config.schema import load_config
from longrein.core.timeline import ACTIVITIES
from longrein.core.world import fill
from longrein.jobs.train import train
from longrein.rollout.mix import load_mix, tasks_of_step
from longrein.system.running import Progress, run_job

_STEPS = 99
# With no baseline and rewards of 1 or 2, no advantage is 0. At this rate the replies keep their lengths.
_SETTINGS = ["rollout.max_reply_tokens=32", "env.val=null", f"checkpoint.every={_STEPS}", f"learner.steps={_STEPS}"]
_SETTINGS += ["algorithm.advantage={baseline: none, reward_bias: 1}", "learner.lr=1e-8"]


class _Enough(Exception):
    pass


def _pacer(turns):
    """Gives a function to call after each step."""
    turn = next(turns)

    def stepped(notes):
        nonlocal turn
        turn.notes.update(notes)
        if (turn := next(turns, None)) is None:
            raise _Enough

    return stepped


def longrein(turns):
    stepped = _pacer(turns)

    class Pacing(Progress):
        def step(self, step, steps, metrics):
            stepped({"tokens": metrics["trained_tokens"], **{a: metrics[f"{a}_seconds"] for a in ACTIVITIES}})

    with tempfile.TemporaryDirectory() as out, suppress(_Enough):
        (config := load_config(None, [*overrides(), *_SETTINGS, f"out={out}"])).tune_process()
        run_job(train(config, Pacing()))


def trl(turns):
    import torch
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from longrein.system.heap import keep_freed_memory

    keep_freed_memory()
    stepped, lengths, (device, dtype) = _pacer(turns), [], precision()

    def reward(completion_ids, **_):
        lengths[:] = map(len, completion_ids)
        return [random.random() for _ in lengths]

    class Pacing(TrainerCallback):
        def on_step_end(self, *_, **__):
            stepped({"tokens": sum(lengths)})

    with tempfile.TemporaryDirectory() as out, suppress(_Enough):
        options = {"num_generations": 8, "max_completion_length": 32, "learning_rate": 1e-8, "shuffle_dataset": False}
        options |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4}
        options |= {"gradient_checkpointing": False}
        options |= {"use_cpu": device.type == "cpu", "bf16": dtype == torch.bfloat16, "disable_tqdm": True}
        arguments = GRPOConfig(out, max_steps=_STEPS, save_strategy="no", report_to="none", **options)
        prompts = Dataset.from_list([{"prompt": messages} for messages in _prompts()])
        trainer = GRPOTrainer(str(model().folder), reward, arguments, prompts, callbacks=[Pacing()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def _prompts():
    """Those that longrein's steps take, in their order."""
    config = load_config(None, overrides())
    tasks, (prompt,) = load_mix(config.parts, "train"), config.agent.prompts
    for step in range(1, _STEPS + 1):
        for task in tasks_of_step(tasks, config.seed, step, config.rollout.tasks_per_step):
            user = fill(prompt.user, {"task": task.task.instruction})
            yield [{"role": "system", "content": prompt.system}, {"role": "user", "content": user}]


def measure(repeats):
    case = "one GRPO step"
    return race([Contestant("longrein", longrein), Contestant("TRL", trl, "trl")], {case: None}, repeats)[case]
