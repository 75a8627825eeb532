"""Two multi-turn games that others wrote, which pay 1 for a win and nothing else.

This file also runs under the games' own interpreter, where it prints the demonstrations for the lake's warm start.
"""

import json
import random
import runpy
from pathlib import Path

_FROZEN_LAKE = Path(__file__).parents[2] / "examples/gym/frozen_lake.py"
_TASKS_PER_STEP, _WARM_STEPS = 8, 4

GAMES = {
    "lake": {"system": "Reply with one word.", "tokens": 3, "steps": 15, "lr": 2e-5},
    "guess": {"system": r"Reply only with your guess, as in \boxed{5}.", "tokens": 8, "steps": 30, "lr": 4e-5},
}


def lake():
    """Gymnasium's FrozenLake, with a map for each seed. A win takes six moves or more."""
    return runpy.run_path(str(_FROZEN_LAKE))["FrozenLake"](size=4)


def guess():
    """gem's GuessTheNumber, without its pay for a near miss and its penalty for a bad move. It has up to four turns."""
    import gem

    env = gem.make("game:GuessTheNumber-v0-easy")
    step = env.step

    def sparse(action):
        observation, reward, *rest = step(action)
        return observation, float(reward == 1), *rest

    env.step = sparse
    return env


def config(name, python):
    """The held-out episodes are sampled, since a greedy policy's success moves in jumps."""
    return {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "env": {"kind": "gym", "make": f"{__file__}:{name}", "python": python, "train": 10_000, "val": 500},
        "agent": {"prompts": {"system": GAMES[name]["system"]}},
        "rollout": {"tasks_per_step": _TASKS_PER_STEP, "group_size": 4, "max_reply_tokens": GAMES[name]["tokens"]},
        "learner": {key: GAMES[name][key] for key in ("steps", "lr")},
        "validation": {"every": 5},
        "engine": {"cache": "512MiB"},
    }


def warm_start(demonstrations):
    """The overrides that make the model from which every run on the lake starts. Without it, wins are very rare."""
    section = {"data": str(demonstrations), "steps": _WARM_STEPS, "lr": 5e-5}
    return [f"learner.warm_start={json.dumps(section)}", f"learner.steps={_WARM_STEPS}", "validation.limit=1"]


def _demonstration(seed):
    """It goes down or right at random, so it teaches the form of a move and the heading, and nothing about holes."""
    env, draw, ended = lake(), random.Random(f"moves {seed}"), False
    messages, (observation, _) = [{"role": "system", "content": GAMES["lake"]["system"]}], env.reset(seed=seed)
    while not ended:
        move = draw.choice(["down", "right"])
        messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": move}]
        observation, _, terminated, truncated, _ = env.step(move)
        ended = terminated or truncated
    return {"messages": messages}


if __name__ == "__main__":
    for seed in range(_TASKS_PER_STEP * _WARM_STEPS):
        print(json.dumps(_demonstration(seed)))
