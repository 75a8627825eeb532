"""A job in a process of its own, which holds sandboxes until its input closes, so that a test can end it."""

import asyncio
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

from longrein.core.sandbox import Blueprint
from longrein.sandboxes.shell import open_shell
from tests.sandboxes.machine import eventually, processes_with, unique_seconds


def start_job(config, blueprint, seconds="600", count=1):
    """Returns once each sandbox has left a `sleep` of these seconds in the background."""
    argv, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    job = subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, cwd=Path(__file__).parents[2], process_group=0)
    pickle.dump((config, blueprint, seconds, count), job.stdin)
    assert job.stdout.readline() == b"running\n"
    return job


def descendants(pid):
    table = subprocess.check_output(["ps", "-eo", "pid=,ppid=,stat="], text=True).splitlines()
    parents = {int(row[0]): int(row[1]) for row in map(str.split, table) if not row[2].startswith("Z")}
    found = {pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found & set(parents)


async def assert_nothing_outlives_a_job(config, image, ending):
    """For runtimes whose processes and files are on this machine. With no signal as `ending`, the job just ends."""
    seconds = unique_seconds()
    with start_job(config, Blueprint(image), seconds, 2) as job:
        await eventually(lambda: len(processes_with(f"sleep\0{seconds}")) == 2)
        family = descendants(job.pid)
        assert set(processes_with(seconds)) <= family
        async with config.open():
            assert len(list(config.scratch.iterdir())) == 2, "a living job's folder is left alone"
        if ending:
            os.killpg(job.pid, ending)
            job.wait()
    assert job.returncode == -(ending or 0)
    if ending == signal.SIGKILL:
        await eventually(lambda: not family & descendants(0))
        assert list(config.scratch.iterdir())
        async with config.open():
            pass
    assert not family & descendants(0)
    assert not list(config.scratch.iterdir())


async def _hold(config, blueprint, seconds, count):
    told, everyone = asyncio.StreamReader(), asyncio.Barrier(count)

    async def episode(runtime):
        async with runtime.start(blueprint) as sandbox, open_shell(sandbox) as shell:
            await sandbox.expose("127.0.0.1", 1)
            done = await shell.run(f"mkdir -p locked/in; chmod 0 locked; (setsid sleep {seconds} &)")
            assert done.status == 0, done
            if await everyone.wait() == 0:
                os.write(1, b"running\n")
                await told.read()
            await everyone.wait()

    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(told), sys.stdin)
    async with config.open() as runtime, asyncio.TaskGroup() as episodes:
        for _ in range(count):
            episodes.create_task(episode(runtime))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    asyncio.run(_hold(*pickle.load(sys.stdin.buffer)))
