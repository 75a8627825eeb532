import shutil
from pathlib import Path

import pytest

from tests.tiny import write_chat_model

CONFIG = """\
model: ./model
out: run
precision: fp32
env: {kind: letters.py:Letters}
agent: {prompts: {system: ""}}
rollout: {tasks_per_step: 2, group_size: 8, max_reply_tokens: 8}
learner: {steps: 12, lr: 0.02}
validation: {every: 6, group_size: 8}
checkpoint: {every: 4}
"""


@pytest.fixture
def project(tmp_path):
    """A user's folder: a config, an environment of their own, and a tiny chat model."""
    write_chat_model(tmp_path / "model")
    shutil.copy(Path(__file__).parents[1] / "letters.py", tmp_path)
    (tmp_path / "job.yaml").write_text(CONFIG)
    return tmp_path
