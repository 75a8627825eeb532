"""The commands that come before a run: init, check, prepare and doctor."""

import json

import pytest

from tests.cli.commands import exported, longrein, result_of
from tests.envs.folders import CLIENT, harbor, tbench, write
from tests.scripted import write_tokenizer


@pytest.mark.integration
def test_what_init_writes_is_sound(tmp_path):
    assert longrein(tmp_path, "init", "terminal", "new folder").returncode == 0
    done = longrein(tmp_path, "check", "new folder/longrein.yaml", "--json")
    assert done.returncode == 0
    assert [task["status"] for task in json.loads(done.stdout)["tasks"]] == ["sound"] * 3


def test_init_never_overwrites(tmp_path):
    write(tmp_path, {"tasks/val/first-line/task.toml": "mine"})
    done = longrein(tmp_path, "init", "terminal")
    assert (done.returncode, "task.toml exists already" in done.stderr) == (2, True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_init_refuses_an_unknown_kind(tmp_path):
    done = longrein(tmp_path, "init", "chess")
    assert (done.returncode, done.stderr) == (
        2,
        "error: there is no template for 'chess'; take agent, custom, dataset, gym, swe, tau2, terminal, vision\n",
    )


def test_check_says_why_a_task_is_not_sound_and_exits_with_1(tmp_path):
    harbor(tmp_path / "tasks/good")
    harbor(tmp_path / "tasks/rotten", {"solution/solve.sh": "absent-tool"})
    done = longrein(tmp_path, "check", "env.train=tasks", "env.val=null", "out=out")
    assert done.returncode == 1
    assert done.stdout.splitlines()[1].split() == ["rotten", "reference_fails", "0.00", "0.00"]
    assert "absent-tool: command not found" in done.stdout
    assert f"log: {tmp_path}/out/check/logs/train-rotten.log" in done.stdout
    assert "1 of 2 tasks are sound, 1 reference_fails." in done.stdout


def test_a_malformed_task_alone_is_bad_input(tmp_path):
    harbor(tmp_path / "bad", {"task.toml": "["})
    done = longrein(tmp_path, "check", "env.train=bad", "env.val=null")
    assert (done.returncode, "bad/task.toml: not valid TOML" in done.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_prepare_finds_the_model_and_names_the_tasks_that_failed(tmp_path):
    harbor(tmp_path / "tasks/good")
    tbench(tmp_path / "tasks/needy", {"docker-compose.yaml": CLIENT + "  db:\n    image: host\n"})
    model = write(tmp_path / "model", {"config.json": "{}"})
    done = longrein(
        tmp_path, "prepare", "env.train=tasks", "env.val=null", "sandbox.kind=bubblewrap", f"model={model}", "--json"
    )
    assert (done.returncode, json.loads(done.stdout)) == (1, {"tasks": 1, "failed": ["needy"], "model": str(model)})


def test_doctor_says_what_works(tmp_path):
    model = write(tmp_path / "model", {"config.json": '{"model_type": "llama", "max_position_embeddings": 99999999}'})
    write_tokenizer(model, "glm5")
    found = result_of(tmp_path, "doctor", f"model={model}", "device=cpu", "precision=fp32", "agent.max_calls=2")
    details = {check["name"]: check["detail"] for check in found["config"]}
    assert details.pop("device").startswith("cpu in fp32")
    memory = details.pop("memory")
    for part in ("99,999,999 tokens", "(state 107.8, ", "The whole job needs", "sampler ", "Raise learner.devices"):
        assert part in memory
    assert found["ready"]
    assert (details.pop("tool format"), details.pop("trains on")) == ("glm", "the token tree")
    assert details == {"sandbox": "bubblewrap", "model": str(model), "tasks": "320 to train on, 128 held out"}


def test_doctor_says_how_to_get_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = longrein(tmp_path, "doctor", "model=./absent")
    assert done.returncode == 1
    for fix in ("install bubblewrap", "install docker.io", "forge apptainer", "install buildah", "install slirp4netns"):
        assert fix in done.stdout
    assert f"no  model       there is no folder {tmp_path}/absent" in done.stdout


def test_the_dataset_template_is_sound_and_stores_each_rewards_part(tmp_path):
    longrein(tmp_path, "init", "dataset")
    assert {task["status"] for task in result_of(tmp_path, "check", "longrein.yaml")["tasks"]} == {"sound"}
    run = result_of(tmp_path, "eval", "longrein.yaml", "engine.kind=reference", "env.limit=2")["out"]
    stored = [(episode["reward"], episode["reward_parts"]) for episode in exported(tmp_path, run)]
    assert stored == [(1.2, {"correct": 1, "brief": 1})] * 4
