"""The agent workload, and how a benchmark times it.

A 1,024-token preamble is shared by 2 tasks of 64 tokens. Each task has 8 episodes of 4 turns, with 32 sampled tokens a
turn and 48 tokens of observation between turns. Ids are random and fresh in each repeat, so no cache carries over.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from longrein.core.engine import Model
from longrein.core.tokens import Tokens, as_tokens
from longrein.jobs.config import load_config
from longrein.jobs.model import describe_model, fetch_model
from longrein.models.device import describe

PREAMBLE, TASK, REPLY, OBSERVATION = 1024, 64, 32, 48
TASKS, EPISODES, TURNS = 2, 8, 4


class Workload:
    def __init__(self, model: Model, seed: int, *, warm_up: bool = False) -> None:
        self._rng, self._vocabulary = np.random.default_rng(seed), model.vocabulary
        preamble = self.text(64 if warm_up else PREAMBLE)
        tasks = [np.concatenate([preamble, self.text(TASK)]) for _ in range(1 if warm_up else TASKS)]
        self.openings = [task for task in tasks for _ in range(2 if warm_up else EPISODES)]
        """Each episode's first prompt."""

    def text(self, length: int) -> Tokens:
        return as_tokens(self._rng.integers(100, self._vocabulary, length))

    def after(self, prompt: Tokens, reply: Tokens) -> Tokens:
        """The next turn's prompt."""
        return np.concatenate([prompt, reply, self.text(OBSERVATION)])


def set_up(description: str | None) -> tuple[Model, int]:
    """The model and the number of repeats that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="model, device or precision")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    config = load_config(None, arguments.overrides)
    print(f"{config.model} on {describe(config.device, config.precision)}")
    return describe_model(config, fetch_model(config), vocabulary=2**31), arguments.repeats


def compare(cases: Mapping[str, Callable[[Workload], object]], model: Model, repeats: int) -> None:
    """Print each case's median time, and its ratio to the first's. They take turns, so other load falls on all."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for seed in range(repeats + 1):
        for name, case in cases.items():
            workload = Workload(model, seed, warm_up=seed == 0)
            began = time.perf_counter()
            case(workload)
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    for name, seconds in medians.items():
        spread = f"{min(times[name][1:]):.1f} to {max(times[name][1:]):.1f}"
        print(f"  {name:36}{seconds:7.1f} s {seconds / next(iter(medians.values())):6.1f} x   ({spread})")
