"""The real `longrein train`, on a small random model, until it has learned a task. It is killed once, and resumed."""

import json
import shutil
import subprocess
import sys

from longrein.runs.folder import RunFolder
from tests import letters
from tests.tiny import write_chat_model

CONFIG = """\
model: ./model
out: run
env: {kind: letters.py:Letters}
agent: {prompts: {system: ""}}
rollout: {tasks_per_step: 4, group_size: 8, max_reply_tokens: 8}
learner: {lr: 0.01}
validation: {every: 100, group_size: 8}
checkpoint: {every: 2}
"""
STEPS = 24


def run(part):
    write_chat_model(part.folder / "model", num_hidden_layers=2, hidden_size=32)
    shutil.copy(letters.__file__, part.folder)
    (part.folder / "job.yaml").write_text(CONFIG)
    command = [sys.executable, "-m", "longrein", "train", "job.yaml", f"device={part.device}", "--json"]

    with subprocess.Popen([*command, "learner.steps=999"], cwd=part.folder, stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr:
            print(" ", line, end="")
            if line.startswith("step 5/"):
                job.kill()
    folder = RunFolder(part.folder / "run")
    saved = folder.checkpoints.latest().step

    changes = [f"learner.steps={max(STEPS, saved + 4)}", "learner.gradient_checkpointing=true"]
    result = json.loads(subprocess.check_output([*command, *changes], cwd=part.folder))
    before, after = (result["val"][place]["mean_reward"] for place in (0, -1))
    with folder.reading() as database:
        gap = max(database.metric("gap").values())
    part.check("train: it resumed after a kill", "Resuming" in (folder.path / "log.txt").read_text())
    part.check("train: the model learned", before < 0.2 and after > 0.7)
    part.check("train: sampler and learner agree", gap < 0.05)
    for name, value in {"reward before": before, "reward after": after, "largest gap": gap}.items():
        part.figure(f"train: {name}", value)
