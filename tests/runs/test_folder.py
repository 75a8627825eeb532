import json
from dataclasses import replace

import numpy as np
import pytest

from longrein.core.episode import RefusedRequest
from longrein.core.errors import InputError, JobError
from longrein.core.world import Grade
from longrein.runs.checkpoints import CheckpointConfig
from longrein.runs.export import export
from longrein.runs.folder import RunFolder
from tests.records import call, episode

TOOLS = [{"type": "function", "function": {"name": "bash"}}]


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def stored(folder, *episodes):
    with RunFolder(folder).writing("train") as database:
        database.add(1, episodes, {"reward": 0.5})
    return folder


def test_an_episode_that_branches_comes_back_whole_from_a_folder_that_has_moved(tmp_path):
    calls = [
        call([1, 2], [3, 4], [-0.25, -0.5], messages=said("a", "b"), tools=TOOLS),
        call([9], [8], temperature=0.5, messages=said("a subagent")),
        call([1, 2, 3, 4, 5], [6], messages=said("a", "b", "é\0'; --", "d"), tools=TOOLS),
        call([1, 2, 3], [7], messages=said("a", "edited"), tools=TOOLS),
    ]
    grade = Grade(0.5, False, tests={"t": "failed"}, log="output")
    refused = (RefusedRequest(1, "messages", "invalid_request", "a cause", '{"é": 1}'),)
    original = episode(0.5, calls, grade=grade, group=3, sample=2, trained=True, seconds=1.5, refused=refused)
    moved = stored(tmp_path / "a", original).rename(tmp_path / "b ?#%20")
    with RunFolder(moved).reading() as database:
        [read] = database.episodes()
    assert replace(read, calls=()) == replace(original, calls=())
    for theirs, ours in zip(read.calls, calls, strict=True):
        assert (theirs.messages, theirs.tools) == (ours.messages, list(ours.tools))
        assert theirs.temperature == ours.temperature
        np.testing.assert_equal((theirs.prompt, vars(theirs.reply)), (ours.prompt, vars(ours.reply)))


def test_an_episodes_size_grows_with_its_distinct_tokens(tmp_path):
    turns = range(1, 101)
    calls = [call(range(300 * n), [300 * n], messages=said(*["x" * 1000] * n), tools=TOOLS) for n in turns]
    stored(tmp_path, episode(1, calls))
    assert (tmp_path / "run.sqlite").stat().st_size < 3 * (4 * 30_000 + 100_000)


def test_export_gives_ids_or_messages_and_null_for_a_void(tmp_path):
    stored(tmp_path, episode(1, [call([1], [2], messages=said("a"))], trained=True), episode(None, []))
    graded, void = json.loads(json.dumps(list(export(tmp_path))))
    assert (graded["verdict"], graded["passed"], graded["reward"]) == ("graded", True, 1)
    assert graded["calls"] == [
        {"prompt_ids": [1], "reply_ids": [2], "logprobs": [-1], "versions": [0], "temperature": 1, "trained": True}
        | {"images": [], "replayed": False}
    ]
    assert (void["outcome"], void["reward"]) == ("void", None)
    assert next(export(tmp_path, messages=True))["calls"][0]["messages"] == said("a")


def test_steps_after_a_checkpoint_can_be_taken_again(tmp_path):
    with RunFolder(stored(tmp_path, episode(0))).writing("train") as database:
        database.add(2, [episode(0, step=2)], {"reward": 0})
        database.supersede_after(1)
        database.add(2, [episode(1, step=2)], {"reward": 1})
        assert [(each.step, each.reward) for each in database.episodes()] == [(1, 0), (2, 1)]
        assert database.metric("reward") == {1: 0.5, 2: 1}


def test_old_checkpoints_go_only_once_a_new_one_is_whole(tmp_path):
    checkpoints = RunFolder(tmp_path).checkpoints
    for step in (9, 10, 11):
        with checkpoints.writing(step) as checkpoint:
            checkpoint.optimizer.write_text(str(step))
        checkpoints.prune(CheckpointConfig(keep=2), {})
    with pytest.raises(OSError, match="full"), checkpoints.writing(12):
        raise OSError("the disk is full")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000010", "step-000011"]
    assert checkpoints.latest().optimizer.read_text() == "11"


def test_a_folder_takes_one_job_at_a_time(tmp_path):
    with RunFolder(tmp_path).writing("train"), pytest.raises(JobError, match="another job is running"):
        stored(tmp_path)


def test_a_users_own_files_are_not_written_over(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"config\.yaml would be lost"):
        stored(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("marker", "message"),
    [('{"format": 999, "job": "train"}', "upgrade"), ("{", "format version"), (None, "not a run")],
)
def test_what_cannot_be_read_says_why(tmp_path, marker, message):
    if marker:
        (tmp_path / "run.json").write_text(marker)
    with pytest.raises(InputError, match=message):
        list(export(tmp_path))


def test_checkpoints_are_ranked_with_voids_and_grader_errors_as_failures(tmp_path):
    def add(step, *rewards):
        database.add(step, [episode(reward, split="val", step=step) for reward in rewards], {})

    with RunFolder(tmp_path).writing("train") as database:
        add(1, 1, 1, None, None)
        add(2, 1, 1, 1, 0)
        assert database.held_out_scores() == {1: 0.5, 2: 0.75}
        add(3, -1, 1)
        database.add(4, [episode(0, split="val", step=4, grade=Grade(0.0, False, "grader_error"))], {})
        assert database.held_out_scores() == {1: 0, 2: 0.75, 3: 0, 4: -1}
