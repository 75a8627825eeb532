import json

import pytest

from tests.cli.commands import longrein, metric

pytestmark = pytest.mark.product


def logged_to_wandb(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = path.read_bytes(), 7  # LevelDB's log: blocks of 32 KiB, and a header of 7 bytes for each record
    whole = b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            items, whole = Record.FromString(whole).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tensorboard_and_wandb_get_the_metrics_also_across_a_resume(project, monkeypatch):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (2, 3):
        done = longrein(
            project,
            "train",
            "job.yaml",
            f"learner.steps={steps}",
            "tracking={tensorboard: true, wandb: {mode: offline}}",
            "--json",
        )
        assert json.loads(done.stdout)["steps"] == steps, done.stderr
    rewards = metric(project / "run", "reward")
    events = EventAccumulator(str(project / "run/tensorboard")).Reload().Tensors("reward")
    assert {event.step: float(make_ndarray(event.tensor_proto)) for event in events} == pytest.approx(rewards)
    files = sorted(project.glob("run/wandb/offline-run-*/*.wandb"))
    assert {row["step"]: row["reward"] for file in files for row in logged_to_wandb(file) if "reward" in row} == rewards
    assert (len(files), len({file.name for file in files})) == (2, 1)
