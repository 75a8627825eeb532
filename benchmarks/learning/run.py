"""One training run, in a process of its own. Its result is kept in a file, so an interrupted benchmark goes on."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import longrein
from benchmarks.learning import gym
from longrein.config.schema import load_config
from longrein.jobs.train import train
from longrein.system.running import Progress, run_job


def curve(result, trainer, *arguments, python=sys.executable, threads=None):
    """A run's held-out `reward` by its `episodes` and `seconds`. It trains only if the file `result` is missing."""
    if not result.exists():
        print(f"Training {result.stem}.\n", end="", flush=True)  # one write, since runs start in several threads
        env = {**os.environ, "PYTHONPATH": str(Path(longrein.__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
        env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        with (log := result.with_suffix(".log")).open("w") as output:
            command = [python, "-m", __name__, result, trainer, *arguments]
            if subprocess.run(command, env=env, stdout=output, stderr=output, check=False).returncode:
                sys.exit(f"It failed. See {log}.")
    return json.loads(result.read_text())


def _longrein(out, path, *overrides):
    config, points, spent = load_config(Path(path), [f"out={out}", *overrides]), [], Counter()
    episodes = config.rollout.tasks_per_step * config.rollout.group_size

    class Curve(Progress):
        def step(self, step, steps, metrics):
            print(step, json.dumps(metrics), flush=True)
            spent.update(seconds=metrics.get("seconds", 0), tokens=round(episodes * metrics.get("episode_tokens", 0)))
            if "val_reward" in metrics:
                points.append({"episodes": step * episodes, **spent, "reward": metrics["val_reward"]})

    config.tune_process()
    run_job(train(config, Curve()))
    return points


if __name__ == "__main__":
    result, trainer, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as out:
        points = {"longrein": _longrein, "trl": gym.trl}[trainer](out, *arguments)
    Path(result).write_text(json.dumps(points))
