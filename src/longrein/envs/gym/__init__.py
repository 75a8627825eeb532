"""Environments with Gymnasium's `reset` and `step`. A task is a seed, and an action is the agent's reply."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr

from longrein.core.auxiliary import Connect
from longrein.core.errors import Fault
from longrein.core.images import Image, as_lines
from longrein.core.sandbox import Runtime
from longrein.core.settings import function_name
from longrein.core.world import Action, Grade, Split, Task, World
from longrein.envs.forking import FULL_REWARD, Adapter, Failed, Forking
from longrein.sandboxes.forks import Forks

_ADAPTER = Path(__file__).with_name("adapter.py")
_FIRST_HELD_OUT = 1_000_000_000
"""So the held-out seeds do not depend on `env.train`, and still fit 31 bits."""

Count = Annotated[int, Field(ge=0, le=_FIRST_HELD_OUT)]


@dataclass(frozen=True)
class Seed(Task):
    seed: int


class Gym(Forking[Seed]):
    kind: str = "gym"
    make: Annotated[str, function_name("package.module:name or file.py:name")]
    """The function or class that makes the environment, as `package.module:name` or `file.py:name`."""
    train: Count = 1000
    """The number of seeds to train on."""
    val: Count = 100
    """The number of held-out seeds."""

    _forks: Forks | None = PrivateAttr(default=None)

    def load(self, split: Split) -> Sequence[Seed]:
        seeds = range(self.train) if split == "train" else range(_FIRST_HELD_OUT, _FIRST_HELD_OUT + self.val)
        return [Seed(f"seed-{seed}", seed) for seed in seeds]

    @asynccontextmanager
    async def ready(self, connect: Connect) -> AsyncIterator[Self]:
        async with self.loaded(_ADAPTER, "make") as forks:
            ready = self.model_copy()
            ready._forks = forks
            yield ready

    @asynccontextmanager
    async def open(self, task: Seed, runtime: Runtime) -> AsyncIterator[World]:
        assert self._forks, "the environment was not made ready"
        async with Adapter.start(self._forks) as adapter:
            try:
                opening = await adapter.call("reset", self.timeout, seed=task.seed)
            except Failed as error:
                raise Fault(f"the environment did not start: {error}") from None
            yield Game(adapter, _message(opening), self.timeout)


def _message(parts: Sequence[str | dict[str, str]]) -> str:
    return as_lines([part if isinstance(part, str) else Image.of_base64(part["png"]) for part in parts])


class Game(World):
    def __init__(self, adapter: Adapter, opening: str, timeout: float) -> None:
        self.opening = opening
        self._adapter = adapter
        self._timeout = timeout
        self._steps: list[dict[str, Any]] = []

    @property
    def _is_over(self) -> bool:
        return bool(self._steps) and self._steps[-1]["observation"] is None

    async def respond(self, text: str) -> str | None:
        if self._is_over:  # A reference solution may go on after the end.
            return None
        self._steps.append(step := await self._adapter.call("step", self._timeout, action=text))
        self.out_of_turns = step["truncated"] and not self._has_passed()
        return None if step["observation"] is None else _message(step["observation"])

    async def reference(self) -> Sequence[Action] | None:
        try:
            replies = await self._adapter.call("reference", self._timeout)
        except Failed as error:
            raise Fault(f"the environment gave no reference solution: {error}") from None
        return None if replies is None else list(map(Action.reply, replies))

    async def grade(self) -> Grade:
        rewards = [step["reward"] for step in self._steps]
        last_words = self._steps[-1]["last_words"] if self._steps else ""
        log = "\n".join(filter(None, [self._adapter.fork.output.text(), last_words]))
        return Grade(math.fsum(rewards), self._has_passed(), log=log, turn_rewards=rewards)

    def _has_passed(self) -> bool:
        """The environment's own last word on it, or else whether the game has ended with a full reward."""
        for step in reversed(self._steps):
            if step["success"] is not None:
                return bool(step["success"])
        return self._is_over and math.fsum(step["reward"] for step in self._steps) >= FULL_REWARD
