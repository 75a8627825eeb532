"""One job's gateway under 2,048 episodes at once, on two Ray nodes of this machine.

The engine is a stand-in for vLLM that answers at once. Times run from the moment at which all episodes are open to the
last call, so they include the episodes' control requests. The agents and the stand-in share the trainer's cores.
"""

import asyncio
import multiprocessing
import os
import random
import secrets
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar

import longrein
from benchmarks import gateway
from benchmarks.workload import model
from longrein.core.world import Environment, Grade, Task, World
from longrein.runs.export import export

EPISODES, TURNS, WORDS = 2048, 4, 1000


class Talk(World):
    """It counts its steps in the sizes of two files."""

    def __init__(self, task, folder):
        self.rng, self.folder, self.turns = random.Random(task.id), folder, 0
        self.opening = self.observation()

    def observation(self):
        return " ".join(self.rng.choices(gateway._WORDS.split(), k=WORDS))

    def count(self, name):
        with (self.folder / name).open("a") as file:
            file.write(".")

    async def begin(self, seed):
        self.count("open")
        while (self.folder / "open").stat().st_size < EPISODES:
            await asyncio.sleep(0.5)

    async def respond(self, text):
        self.turns += 1
        return self.observation() if self.turns < TURNS else self.count("done")

    async def grade(self):
        return Grade(self.turns / TURNS, self.turns == TURNS)


class Talks(Environment):
    folder: Path
    needs_sandbox: ClassVar[bool] = False

    def load(self, split):
        return [Task(str(number)) for number in range(EPISODES)]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Talk(task, self.folder)


def clocks_when_all(file, loop):
    while not file.exists() or file.stat().st_size < EPISODES:
        time.sleep(0.1)
    return time.process_time(), time.clock_gettime(loop), time.monotonic()


def measure():
    """Gives the calls a second. The job runs in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run).result()


def _run():
    from tests.runners.test_ray import HEAD, OTHER, node

    os.environ |= {"RAY_ADDRESS": f"{HEAD}:6379", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(Path(__file__).parents[1])}
    with (
        tempfile.TemporaryDirectory() as folder,
        gateway._serving(gateway._stand_in, str(model().folder)) as url,
        node(HEAD, "--head", "--include-dashboard=false", f"--temp-dir={folder}"),
        node(OTHER, f"--address={HEAD}:6379"),
    ):
        (job := Path(folder, "job.yaml")).write_text(f"""
            model: {model().folder}
            out: run
            env: {{kind: "benchmarks.load:Talks", folder: {folder}}}
            engine: {{kind: vllm, urls: "{url}"}}
            gateway: {{host: {HEAD}}}
            rollout: {{runner: {{kind: ray}}, concurrency: {EPISODES}, retries: 0, max_reply_tokens: {gateway.REPLY}}}
            validation: {{group_size: 1}}
        """)
        watch = partial(clocks_when_all, loop=time.pthread_getcpuclockid(threading.get_ident()))
        moments = ThreadPoolExecutor(1).map(watch, [Path(folder, "open"), Path(folder, "done")])
        result = longrein.evaluate(job, progress=False)
        calls = sum(len(episode["calls"]) for episode in export(Path(result["out"])))
        assert (calls, result["refused_requests"]) == (EPISODES * TURNS, 0), f"only {calls} calls are stored: {result}"
        cpu, loop, wall = (1000 * (end - start) / calls for start, end in zip(*moments, strict=True))
        print(f"    {1000 / wall:.0f} calls a second, and all {calls} are stored")
        print(f"    a call takes {cpu:.2f} ms of the trainer's CPU time, and {loop:.2f} ms of that on its event loop")
        return 1000 / wall
