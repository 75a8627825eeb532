from pathlib import Path

import pytest

import longrein
from longrein.runs.export import export
from tests.tiny import write_chat_model

CONFIG = """\
model: ./model
precision: fp32
env: {kind: "tests.letters:Letters"}
agent: {prompts: {system: ""}}
rollout: {tasks_per_step: 2, group_size: 3, max_reply_tokens: 8, concurrency: 1}
learner: {steps: 8, lr: 0.01}
validation: {every: 2}
checkpoint: {every: 2, keep: 2, keep_best: 0}
"""


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The config of a deterministic run."""
    folder = tmp_path_factory.mktemp("job")
    write_chat_model(folder / "model")
    (folder / "job.yaml").write_text(CONFIG)
    return folder / "job.yaml"


@pytest.fixture(scope="session")
def assert_as_unbroken(job):
    """The same weights, the same episodes each trained once, and no file more."""

    def state(run):
        files = sorted(
            str(path.relative_to(run)) for path in run.rglob("*") if "damaged" not in str(path.relative_to(run))
        )
        return files, list(export(run)), Path(run, "checkpoints/step-000008/model/model.safetensors").read_bytes()

    longrein.train(job, [f"out={job.parent}/unbroken"])
    expected = state(job.parent / "unbroken")

    def check(run):
        for own, unbroken in zip(state(run), expected, strict=True):
            assert own == unbroken

    return check
