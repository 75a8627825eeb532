"""A real Ray cluster of two nodes, each at a loopback address of its own."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.apis import frozen_api
from tests.cli.commands import exported, longrein, metric, result_of, started
from tests.envs.folders import harbor

pytestmark = pytest.mark.cluster

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
ON_RAY = ["job.yaml", "rollout.runner.kind=ray", f"gateway.host={HEAD}"]
HELD = '''
import asyncio, os, pathlib
from contextlib import asynccontextmanager
from longrein.core.world import Grade

class Held(Letters):
    """It says where it played, and waits while there is a file `hold`."""

    folder: str

    @asynccontextmanager
    async def open(self, task, runtime):
        world, folder = Saying(task.id, self.letter), pathlib.Path(self.folder)
        graded = world.grade

        async def grade():
            with (folder / "played").open("a") as file:
                print(os.environ["NODE"], file=file)
            while (folder / "hold").exists():
                await asyncio.sleep(0.05)
            return await graded()

        world.grade = grade
        yield world
'''


TELLING = """
import os

class Telling(Letters):
    password: str

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Saying(f"{self.password} has {len(self.password)} characters; {os.getenv('SHOP_TOKEN', 'none')}", "a")
"""


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextmanager
def node(address, *flags):
    flags = [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000", *flags]
    command = [Path(sys.executable).with_name("ray"), "start", "--block", *flags]
    process = subprocess.Popen(command, env={**os.environ, "NODE": address}, stdout=subprocess.PIPE, text=True)
    try:
        assert any("--block" in line for line in process.stdout)
        yield process
    finally:
        kill(process)


@pytest.fixture(scope="module")
def head():
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make cluster` runs Ray where there is no network")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        variables = {"RAY_ADDRESS": f"{HEAD}:6379", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        for name, value in {**variables, "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        with node(HEAD, "--head", "--include-dashboard=false", f"--temp-dir={folder}") as process:
            yield process


@pytest.fixture
def other(head):
    with node(OTHER, f"--address={HEAD}:6379") as process:
        yield process


@pytest.fixture
def held(project):
    with (project / "letters.py").open("a") as file:
        file.write(HELD)
    (project / "played").touch()
    return [*ON_RAY, "env.kind=letters.py:Held", f"env.folder={project}", "validation.limit=1"]


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def await_line(job, start):
    seen = []
    assert any(seen.append(line) or line.startswith(start) for line in job.stderr), "".join(seen)


def test_a_node_is_killed_in_mid_step_another_joins_and_each_episode_counts_once(project, other, held):
    def played():
        return Counter((project / "played").read_text().split())

    with ExitStack() as stack:
        job = stack.enter_context(started(project, "train", *held, "rollout.retries=0"))
        stack.callback(job.kill)
        await_line(job, "step 2/")
        (project / "hold").touch()
        before = played()[OTHER]
        until(lambda: played()[OTHER] > before)
        kill(other)
        await_line(job, f"warning: The node {OTHER} is lost")
        stack.enter_context(node("127.0.0.4", f"--address={HEAD}:6379"))
        await_line(job, "The node 127.0.0.4 has joined")
        (project / "hold").unlink()
        assert job.wait(120) == 0, job.stderr.read()
    episodes = [e for e in exported(project, "run") if e["split"] == "train"]
    assert Counter(e["step"] for e in episodes) == dict.fromkeys(range(1, 13), 16)
    assert {(e["outcome"], len(e["calls"]), e["calls"][0]["trained"]) for e in episodes} == {("done", 1, True)}
    assert (set(played()), played().total() > 12 * 16 + 3 * 8) == ({HEAD, OTHER, "127.0.0.4"}, True)
    assert metric(project / "run", "val_reward")[12] > 0.6


def test_ranks_run_on_both_nodes_a_dead_one_ends_the_job_and_it_resumes_on_one(project, other, held):
    with started(project, "train", *held, "learner.runner=ray", "learner.devices=2") as job:
        try:
            await_line(job, "step 5/")
            (project / "hold").touch()  # so only a watch on the ranks can end it
            [rank] = [p for p in psutil.Process(other.pid).children(recursive=True) if "_Actor" in "".join(p.cmdline())]
            rank.send_signal(signal.SIGKILL)
            assert job.wait(60) == 1
        finally:
            job.kill()
        assert "of the learner is lost" in job.stderr.read()
    (project / "hold").unlink()
    result = result_of(project, "train", *held)
    assert "Resuming" in (project / "run/log.txt").read_text()
    assert (result["val"][-1]["mean_reward"] > 0.6, max(metric(project / "run", "gap").values()) < 1e-4) == (True, True)


def test_sandboxes_limits_and_references_work_on_the_nodes(tmp_path, other):
    with node("127.0.0.4", f"--address={HEAD}:6379"):  # Ray lists it for a while yet
        harbor(tmp_path / "job/task")
    (tmp_path / "job.yaml").write_text("{env: {val: job}, engine: {kind: reference}, validation: {group_size: 4}}")
    assert result_of(tmp_path, "eval", *ON_RAY)["mean_reward"] == 1
    assert result_of(tmp_path, "eval", *ON_RAY, "agent.max_calls=1")["outcomes"] == {"max_calls": 4}
    refused = longrein(tmp_path, "eval", *ON_RAY[:2])
    assert (refused.returncode, "set gateway.host=127.0.0." in refused.stderr) == (2, True)


def test_a_node_gets_the_configs_secrets_and_its_own_are_hidden_too(project, head, monkeypatch):
    with (project / "letters.py").open("a") as file:
        file.write(TELLING)
    monkeypatch.setenv("SHOP_TOKEN", "made-up-7Qx2")
    with node(OTHER, f"--address={HEAD}:6379"):
        monkeypatch.delenv("SHOP_TOKEN")
        job = [*ON_RAY, "env.kind=letters.py:Telling", "env.password=typed456789", "validation.group_size=2"]
        result_of(project, "eval", *job)
    said = {episode["calls"][0]["messages"][-2]["content"] for episode in exported(project, "run", "--messages")}
    assert said == {"*** has 11 characters; none", "*** has 11 characters; ***"}


PLANNING = """
def run(message, session):
    plan = session.complete([{"role": "user", "content": message}], model="planner")["content"]
    return [plan, session.complete([{"role": "user", "content": plan}])["content"]]

def in_company(completions):
    return [len(completions) * text.startswith('["The plan."') for text in completions]
"""
CHATS = """
import secrets
from contextlib import asynccontextmanager
from longrein.core.algorithm import Branch, Prefix
from longrein.core.world import Environment, Grade, Task, World

class Chat(World):
    opening = "hello"

    async def begin(self, seed):
        self.stored, self.user_replies = list(self.user_replies), []

    async def respond(self, text):
        if len(self.user_replies) < 3:
            self.user_replies.append(self.stored.pop(0) if self.stored else {"content": secrets.token_hex(4)})
            return self.user_replies[-1]["content"]

    async def grade(self):
        return Grade(0.0, False)

class Chats(Environment):
    needs_sandbox = False

    def load(self, split):
        return [Task("chat")] if split == "train" else []

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Chat()

class Second(Branch):
    def prefix(self, history):
        return Prefix(history.groups[0][0], 2) if history.groups else None
"""


def test_an_agents_other_model_and_a_groups_reward_work_on_a_node(project, head):
    (project / "mine.py").write_text(PLANNING)
    (project / "rows.jsonl").write_text('{"prompt": "go"}')
    env = "env={kind: dataset, val: rows.jsonl, rewards: 'mine.py:in_company'}"
    agent = "agent={kind: python, function: 'mine.py:run'}"
    with frozen_api() as (url, _):
        planner = f"agent.models.planner={{kind: openai, base_url: '{url}'}}"
        result = result_of(project, "eval", *ON_RAY, env, agent, planner, "validation.group_size=3")
    episodes = exported(project, result["out"])
    assert [(each["reward"], len(each["calls"]), len(each["other_calls"])) for each in episodes] == [(3, 1, 1)] * 3
    done = longrein(project, "eval", *ON_RAY, env, agent)
    assert (done.returncode, "uses the models 'planner', 'policy'" in done.stderr) == (2, True), done.stderr


def test_a_branch_on_a_node_has_its_simulated_user_replayed_up_to_the_fork(project, head):
    (project / "chats.py").write_text(CHATS)
    settings = ["env.kind=chats.py:Chats", "algorithm.branch.kind=chats.py:Second", "learner.steps=2"]
    result_of(project, "train", *ON_RAY, *settings, "rollout.tasks_per_step=1", "rollout.group_size=3")
    parent, _, _, *branches = exported(project, "run", "--messages")
    heard = [[said["content"] for said in each["calls"][-1]["messages"][2::2]] for each in (parent, *branches)]
    assert [[call["replayed"] for call in each["calls"]] for each in branches] == [[True, True, False, False]] * 3
    assert [len(set(said)) for said in zip(*heard, strict=True)] == [1, 1, 4]
