"""Waiting for a CPU that other work holds never counts against an episode. Waiting behind its own work does."""

import importlib
import os
import subprocess
from contextlib import contextmanager

import pytest

from longrein.agents.basic import Basic
from longrein.agents.python import Python
from longrein.envs.terminal import Terminal
from tests.envs.folders import harbor, passes_if
from tests.episodes import ASK, Counting, command, ending, fenced

pytestmark = pytest.mark.integration

WORK = (
    "until read -ra times </proc/$$/stat && ((times[13] + times[14] - ${ticks:=times[13]} >= 30)); do :; done; ticks="
)
"""Takes 0.3 s of CPU, which is about 4 s beside the hogs."""
LIMIT = 2


@contextmanager
def one_cpu(hogs):
    """This thread, and so all that it starts, shares one CPU with some busy processes."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    busy = [
        subprocess.Popen(["sh", "-c", "while [ -d /proc/$PPID ]; do :; done"], start_new_session=True)
        for _ in range(hogs)
    ]
    try:
        yield
    finally:
        os.sched_setaffinity(0, cpus)
        for process in busy:
            process.kill()
            process.wait()


@pytest.fixture
def task(tmp_path, templates):
    templates("smollm2")  # These load before the hogs start.
    importlib.import_module("longrein.agents.mcp_server")
    return lambda tests: Terminal(val=harbor(tmp_path, {"tests/test.sh": tests}), test_timeout=LIMIT)


async def test_not_in_commands_the_agents_time_or_the_tests(played, task):
    env, agent = task(f"{WORK}\n{passes_if('[ -f done ]')}"), Basic(timeout=LIMIT, command_timeout=LIMIT)
    with one_cpu(hogs=12):
        result, _ = await played(agent, fenced(f"{WORK}; touch done"), "Finished.", env=env)
    assert ending(result) == ("done", 1)


async def test_not_in_a_sandbox_that_the_agent_started_itself(played, task):
    agent = command(f"{ASK}[ -f worked ] || {{ {WORK}; }}; touch worked", timeout=LIMIT)
    with one_cpu(hogs=12):
        result, _ = await played(agent, "Two.", env=Counting())
    assert result.outcome == "done"


async def test_not_in_a_python_agents_process(played, task, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import time\n"
        "def run(message, session):\n"
        "    while time.process_time() < 0.3: pass\n"
        "    return session.complete([{'role': 'user', 'content': message}])['content']\n"
    )
    with one_cpu(hogs=12):
        result, _ = await played(Python(function=f"{tmp_path}/mine.py:run", timeout=LIMIT), "Two.", env=Counting())
    assert result.outcome == "done"


@pytest.mark.parametrize(("hogs", "tests"), [(0, WORK), (4, "sleep 5")])
async def test_a_policy_gains_no_time_by_loading_its_sandbox(played, task, hogs, tests):
    load = fenced("for i in $(seq 20); do setsid yes >/dev/null & done; sleep 1")
    env = task(f"{tests}\n{passes_if('true')}")
    with one_cpu(hogs):
        result, _ = await played(Basic(), load, "Finished.", env=env)
    assert (*ending(result), result.grade.verdict) == ("done", 0, "test_timeout")
