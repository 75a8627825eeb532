import pytest

from longrein.core.errors import InputError, JobError
from longrein.core.progress import Progress
from longrein.envs.terminal import Terminal
from longrein.jobs.tasks import load_tasks, prepare_each, runnable
from longrein.sandboxes.bubblewrap import Bubblewrap
from tests.envs.folders import CLIENT, harbor, tbench

TWO_SERVICES = {"docker-compose.yaml": CLIENT + "  db:\n    image: host\n"}


class Counts(Progress):
    def __init__(self):
        self.seen = []

    def count(self, activity, done, total):
        self.seen.append((done, total))


async def test_broken_tasks_are_named_and_the_others_run(tmp_path, caplog):
    harbor(tmp_path / "good")
    harbor(tmp_path / "unreadable", {"task.toml": "["})
    tbench(tmp_path / "needy", TWO_SERVICES)
    env, progress = Terminal(train=tmp_path), Counts()
    async with Bubblewrap().open() as runtime:
        ready = runnable(await prepare_each(env, load_tasks(env, "train"), runtime, progress))
    assert [task.id for task in ready] == ["good"]
    assert progress.seen == [(0, 2), (1, 2), (2, 2)]
    unreadable, needy = caplog.messages
    assert unreadable.startswith(f"task unreadable is left out: {tmp_path}/unreadable/task.toml: not valid TOML")
    assert needy.startswith("task needy is left out:")
    assert "the service db" in needy


def test_a_split_with_no_readable_task_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"env\.val has no usable task\. bad: .*task\.toml"):
        load_tasks(Terminal(val=harbor(tmp_path / "bad", {"task.toml": "["})), "val")


async def test_a_job_in_which_no_task_can_run_fails(tmp_path):
    env = Terminal(val=tbench(tmp_path / "needy", TWO_SERVICES))
    async with Bubblewrap().open() as runtime:
        with pytest.raises(JobError, match=r"no task can run here\. needy: .*the service db"):
            runnable(await prepare_each(env, load_tasks(env, "val"), runtime, Progress()))
