"""`engine.kind: replay` grades a run again."""

import shutil

import pytest

from tests.cli.commands import exported, longrein, result_of
from tests.envs.folders import harbor, passes_if
from tests.envs.tau2.talks import TASKS

pytestmark = pytest.mark.integration

CUSTOMER = """
from contextlib import asynccontextmanager
from longrein.core.chat import ChatBackend, Responder, Response

class Talks(Responder):
    async def respond(self, request, rules, seed):
        text = "###STOP###" if len(request.messages) > 4 else f"My number is {seed}."
        return Response.without_tokens(request, {"role": "assistant", "content": text})

class Customer(ChatBackend):
    @asynccontextmanager
    async def open(self):
        open("opened", "x").close()
        yield Talks()
"""


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_replayed(episodes):
    return [[call | {"replayed": True} for call in episode["calls"]] for episode in episodes]


def test_a_training_run_is_graded_again_with_no_model_and_left_as_it_was(project):
    trained = result_of(project, "train", "job.yaml", "learner.steps=2", "validation.group_size=3")
    shutil.rmtree(project / "model")
    before, replay = files(project / "run"), ["eval", "job.yaml", "engine.kind=replay", "engine.run=run", "out=again"]
    same, other = result_of(project, *replay), result_of(project, *replay, "env.letter=''")
    assert (same["episodes"], same["departures"]) == (12, [])
    assert same["mean_reward"] == pytest.approx(trained["val"][-1]["mean_reward"])
    assert [e["calls"] for e in exported(project, same["out"])] == as_replayed(exported(project, "run")[-12:])
    assert result_of(project, "compare", "run", other["out"])["better"] == 4
    assert files(project / "run") == before


def test_a_replay_says_where_it_departed(tmp_path):
    solution = "# longrein: one line a turn\ncat note\ntouch done"
    for name in ("kept", "edited"):
        harbor(tmp_path / "tasks" / name, {"solution/solve.sh": solution, "environment/note": "old"})
    (tmp_path / "job.yaml").write_text("{model: none, env: {kind: terminal, val: tasks}, validation: {group_size: 1}}")
    result_of(tmp_path, "eval", "job.yaml", "engine.kind=reference", "agent.max_calls=2")
    harbor(tmp_path / "tasks/new")
    (tmp_path / "tasks/edited/environment/note").write_text("new")
    (tmp_path / "tasks/kept/tests/test.sh").write_text(passes_if("false"))

    replay = ["eval", "job.yaml", "engine.kind=replay", "engine.run=runs/job"]
    result = result_of(tmp_path, *replay)
    assert {task["task"]: task["mean_reward"] for task in result["tasks"]} == {"edited": 1, "kept": 0}
    assert result["outcomes"] == {"max_calls": 2}
    (departure,) = result["departures"]
    assert list(departure.values()) == ["edited", 0, 1, "message 4 (tool)", "old", "new"]
    said = longrein(tmp_path, *replay[:3], "engine.run=runs/job/eval-1", "agent.max_calls=1")
    assert "kept, sample 0, call 2: the end\n    was 'max_calls after 2 calls'" in said.stdout
    assert "has no episode of these tasks, which are left out: new" in said.stderr
    assert "engine.run" in longrein(tmp_path, *replay[:3], "engine.run=tasks").stderr


def test_a_simulated_user_is_replayed_too(project):
    (project / "customer.py").write_text(CUSTOMER)
    env = f"{{kind: tau2, domain: retail, val: {TASKS}, user: {{kind: 'customer.py:Customer'}}}}"
    (project / "job.yaml").write_text(f"{{model: ./model, env: {env}, validation: {{group_size: 2}}}}")
    (project / "agent.py").write_text(CUSTOMER.replace('open("opened", "x").close()', "pass").replace("###", ""))
    first = result_of(project, "eval", "job.yaml", "engine.kind=agent.py:Customer")
    again = result_of(project, "eval", "job.yaml", "engine.kind=replay", f"engine.run={first['out']}")
    assert (again["void"], again["departures"], again["outcomes"]) == (0, [], {"done": 2})
    before, after = (exported(project, result["out"], "--messages") for result in (first, again))
    assert [episode["calls"] for episode in after] == as_replayed(before)
