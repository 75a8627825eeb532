"""Whole training runs at a usual size, and at ten times that in one respect.

The model is tiny and random, and the tasks need no sandbox, so that the trainer's own costs show. Time runs from the
first episode on. Memory is the peak above the level at that moment.
"""

import multiprocessing
import random
import string
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from typing import ClassVar

import psutil

from benchmarks.race import peak_memory
from longrein.config.schema import load_config
from longrein.core.world import Environment, Grade, Task, World
from longrein.jobs.train import train
from longrein.system.running import Progress, run_job

USUAL = {"env.turns": 10, "env.context": 400, "rollout.tasks_per_step": 8, "env.tasks": 10_000, "learner.steps": 3}
LONG = {"env.turns": 2, "rollout.tasks_per_step": 4, "learner.steps": 300}
_FIXED = ["env.kind=benchmarks.growth:Chats", "agent={max_calls: 1000, prompts: [{system: ''}]}", "precision=fp32"]
_FIXED += ["rollout.max_reply_tokens=4", "rollout.group_size=4", "checkpoint.every=1000"]


class Chat(World):
    def __init__(self, task, env):
        self._left, self._rng = env.turns, random.Random(task.id)
        self.opening = "".join(self._rng.choices(string.ascii_lowercase, k=env.context))

    async def respond(self, text):
        self._left -= 1
        return "".join(self._rng.choices(string.ascii_lowercase, k=8)) if self._left else None

    async def grade(self):
        return Grade(random.random(), False)


class Chats(Environment):
    turns: int
    context: int
    tasks: int
    needs_sandbox: ClassVar[bool] = False

    def load(self, split):
        return [Task(str(number)) for number in range(self.tasks if split == "train" else 0)]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Chat(task, self)


class _Watch(Progress):
    began = None

    def __init__(self):
        self.resident = []

    def count(self, activity, done, total):
        if self.began is None and activity == "train episodes":
            self.began, self.level = time.perf_counter(), psutil.Process().memory_info().rss

    def step(self, step, steps, metrics):
        self.resident.append(psutil.Process().memory_info().rss / 1e6)


def _run(model, sizes):
    with tempfile.TemporaryDirectory() as out:
        settings = [f"model={model}", f"out={out}", *_FIXED, *(f"{key}={value}" for key, value in sizes.items())]
        (config := load_config(None, settings)).tune_process()
        run_job(train(config, watch := _Watch()))
    return time.perf_counter() - watch.began, (peak_memory() - watch.level) / 1e6, watch.resident


def measure():
    """Each size runs once, in a new process."""
    from tests.tiny import write_chat_model

    with tempfile.TemporaryDirectory() as folder:
        write_chat_model(model := Path(folder), max_position_embeddings=2**16)
        usual = None
        for key in [None, *USUAL]:
            with multiprocessing.get_context("spawn").Pool(1) as process:
                sizes = {name: size * (10 if name == key else 1) for name, size in USUAL.items()}
                seconds, memory, _ = process.apply(_run, [model, sizes])
            usual = usual or (seconds, memory)
            title = f"{key}={sizes[key]}" if key else "the usual size"
            print(
                f"    {title:28}{seconds:7.1f} s {seconds / usual[0]:5.1f} x{memory:7.0f} MB {memory / usual[1]:5.1f} x"
            )
        with multiprocessing.get_context("spawn").Pool(1) as process:
            _, _, resident = process.apply(_run, [model, USUAL | LONG])
        print(f"    resident after each 50 of 300 steps: {', '.join(f'{size:.0f}' for size in resident[49::50])} MB")
