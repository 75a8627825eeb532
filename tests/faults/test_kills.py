"""Killing and stopping the real command."""

import asyncio
import itertools
import os
import random
import shutil
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest

from longrein.sandboxes.scratch import open_scratch
from longrein.system.background import in_own_thread
from tests.faults.scale import SEED, sized
from tests.forked import forked

SIGNS = {"a checkpoint": "checkpoints/partial", "a database write": "run.sqlite-journal"}


def start(job, folder):
    settings = [f"out={folder}/run", "env.kind=tests.faults.kinds:Boxed", f"sandbox.scratch={folder}/scratch"]
    return forked(folder, ["train", job, *settings], folder / "said", folder / "said")


def await_file(process, path):
    while process.is_alive() and not path.exists():
        time.sleep(0.0001)


def stored(run):
    """Read from a copy, so that it is the resumed job that rolls a broken write back."""
    shutil.rmtree(copy := run.with_name("copy"), ignore_errors=True)
    copy.mkdir()
    for path in run.glob("run.sqlite*"):
        shutil.copy(path, copy)
    with closing(sqlite3.connect(copy / "run.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'metrics'").fetchall():
            return set()
        return set(database.execute("SELECT id, task, step, reward, reply FROM episodes JOIN calls ON id = episode"))


def kill(process, run):
    """Gives what it was in the middle of, or None if it had ended. It is frozen first, so that we can look."""
    with suppress(psutil.NoSuchProcess):
        (trainer := psutil.Process(process.pid)).suspend()
        while trainer.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        family, inside = trainer.children(recursive=True), [name for name in SIGNS if (run / SIGNS[name]).exists()]
        trainer.kill()
        deadline = time.monotonic() + 30
        while any(map(is_running, family)):
            assert time.monotonic() < deadline, "a process outlives the job"
            time.sleep(0.01)
        return next(iter(inside), "anything else")
    return None


async def open_and_close(scratch):
    async with open_scratch(scratch, "bubblewrap"):
        pass


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.integration
def test_killed_at_random_moments_every_run_ends_as_an_unbroken_one(job, assert_as_unbroken, tmp_path, capsys):
    rng, kills = random.Random(SEED), Counter()

    def wanted():
        return kills.total() < sized(8, 100) or any(kills[name] < sized(1, 15) for name in SIGNS)

    for number in itertools.takewhile(lambda _: wanted(), range(200)):
        (folder := tmp_path / str(number)).mkdir()
        run, seen, status = folder / "run", set(), None
        while status != 0:
            process = start(job, folder)
            if wanted():
                time.sleep(rng.uniform(0, 1.5))
                if sign := rng.choice([None, *SIGNS.values()]):
                    await_file(process, run / sign)
                    time.sleep(rng.uniform(0, 0.001 if "journal" in sign else 0.02))
                kills.update(filter(None, [kill(process, run)]))
            process.join()
            status, before, seen = process.exitcode, seen, stored(run)
            assert status in (0, -signal.SIGKILL), (folder / "said").read_text()
            assert before <= seen, "a stored episode is lost"
        assert_as_unbroken(run)
        if "has taken its" in (folder / "said").read_text():  # Killed as it cleaned up, it waits for the next job.
            asyncio.run(open_and_close(folder / "scratch"))
        assert [path for path in (folder / "scratch").glob("*") if (path / "taken").exists()] == []
    with capsys.disabled():
        print(f"{kills.total()} kills in {number + 1} runs: {dict(kills)}")
    assert not wanted()


@pytest.mark.parametrize(("stop", "sign"), [(signal.SIGINT, "step-000002"), (signal.SIGTERM, "partial")])
@pytest.mark.integration
def test_a_stopped_run_says_how_to_resume_and_leaves_nothing(job, assert_as_unbroken, tmp_path, stop, sign):
    await_file(process := start(job, tmp_path), tmp_path / "run/checkpoints" / sign)
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, stop)
    process.join()
    said = (tmp_path / "said").read_text()
    assert (process.exitcode, "The same command resumes" in said, "Traceback" in said) == (130, True, False)
    assert not [*filter(is_running, family), *(tmp_path / "scratch").iterdir(), *tmp_path.rglob("*partial")]
    start(job, tmp_path).join()
    assert_as_unbroken(tmp_path / "run")


async def test_stopping_does_not_wait_for_the_end_of_a_long_step():
    began, ended = threading.Event(), []

    def endless():
        try:
            began.set()
            for _ in range(60_000):
                time.sleep(0.001)
            ended.append("by itself")
        finally:
            ended.append("cleaned up")

    step = asyncio.create_task(in_own_thread(endless))
    await asyncio.to_thread(began.wait)
    step.cancel()
    await asyncio.wait([step])
    assert (step.cancelled(), ended) == (True, ["cleaned up"])
