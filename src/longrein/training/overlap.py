"""Overlapping learning with the tail of a rollout: idle cores accumulate the gradient of the finished groups."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from longrein.algorithms.examples import Example
from longrein.core.timeline import Phase
from longrein.learner.protocol import Accumulator
from longrein.system.background import in_own_thread
from longrein.system.cpu import CpuTimes

T = TypeVar("T")

_WINDOW = 0.2
"""The seconds over which idleness is judged."""
_MOST_OWN, _LEAST_IDLE = 0.2, 0.6
"""In cores: what this process uses while it samples nothing, and what must be idle for the learner to start."""


async def accumulating(
    rollout: Coroutine[Any, Any, T], finished: Callable[[], Sequence[Example]], learner: Accumulator
) -> tuple[T, list[Phase]]:
    """Await the rollout. `finished` gives its batch so far. Also returns the times at which the learner worked."""
    playing, phases, known = asyncio.create_task(rollout), list[Phase](), 0
    try:
        while not playing.done():
            if await _stays_idle(playing) and len(batch := finished()) > known:
                began, known = time.monotonic(), len(batch)
                await in_own_thread(learner.accumulate, batch)
                phases.append(Phase("learning", began, time.monotonic()))
        return playing.result(), phases
    finally:
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)


async def _stays_idle(playing: asyncio.Task[Any]) -> bool:
    """A batch in parts shares fewer prefixes, so it is split only where the cores would go unused."""
    before = CpuTimes.now()
    if (await asyncio.wait([playing], timeout=_WINDOW))[0]:
        return False
    own, idle = CpuTimes.now().cores_since(before)
    return own < _MOST_OWN and idle > _LEAST_IDLE
