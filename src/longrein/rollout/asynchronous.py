"""Asynchronous rollout: the episodes of later steps are played while the learner works on an earlier one.

Each step has its own tasks, as in synchronous training, and they start once the weights are new enough. So no token can
be too old, no episode is dropped for being slow, and there is no queue that a resumed run would have to restore.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class AsyncRollout(Generic[T]):
    def __init__(self, play: Callable[[int], Coroutine[Any, Any, T]], max_staleness: int, last: int) -> None:
        self._play, self._max_staleness, self._last = play, max_staleness, last
        self._steps: dict[int, asyncio.Task[T]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._steps.values():
            task.cancel()
        await asyncio.gather(*self._steps.values(), return_exceptions=True)

    async def take(self, step: int) -> T:
        """Start the steps that are now allowed, and await this one. The engine must have its starting weights."""
        for later in range(step, min(step + self._max_staleness, self._last) + 1):
            if later not in self._steps:
                self._steps[later] = asyncio.create_task(self._play(later))
        played = await self._steps[step]
        del self._steps[step]
        return played
