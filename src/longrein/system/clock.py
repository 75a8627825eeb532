"""The clock of an episode's time limits, which does not count waiting for a CPU that other work holds."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache
from typing import Any

from longrein.system.background import in_background

log = logging.getLogger(__name__)

SLOWEST = 0.01
"""The least pace, so that a limit is reached however busy the machine is."""


def pace_of(source: object) -> float:
    """The seconds that count in each real one: the `pace` of a sandbox or a process, or 1 if it measures none."""
    return max(getattr(source, "pace", 1.0), SLOWEST)


def tick_for(seconds: float) -> float:
    """How often a limit this far away looks at the pace. Hundreds of clocks run at once, on one event loop."""
    return min(max(seconds / 50, 0.1), 2.0)


class Clock:
    """Counts `seconds` down at the pace of `source`, while somebody waits on it."""

    def __init__(self, source: object, seconds: float | None) -> None:
        self.left = self._wall_left = math.inf if seconds is None else seconds
        self._source = source

    @property
    def expired(self) -> bool:
        return self.left < 1e-6

    async def wait(self, futures: Collection[asyncio.Future[Any]] = ()) -> bool:
        """Wait until one of the futures is done, or else the time is up. True in the first case."""
        while not self.expired and not any(future.done() for future in futures):
            pace, began = pace_of(self._source), time.monotonic()
            tick = min(tick_for(self.left), self.left / pace)
            try:
                if futures:
                    await asyncio.wait(futures, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(tick)
            finally:
                took = time.monotonic() - began
                self.left -= pace * min(took, tick)  # What a tick runs over, this process itself has waited.
                self._wall_left -= took
            if self._wall_left < -1 and self.left > 1:
                _warn_once()
        return any(future.done() for future in futures)

    @asynccontextmanager
    async def timeout(self) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, but on this clock."""

        async def expire() -> None:
            await self.wait()
            limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            counting = asyncio.create_task(expire())
            try:
                yield
            finally:
                counting.cancel()

    def running(self) -> AbstractAsyncContextManager[None]:
        """Count during the block, without ending it."""

        async def count() -> None:
            await self.wait()

        return in_background(count())


@cache
def _warn_once() -> None:
    log.warning(
        "The CPUs are overbooked. longrein's time limits do not count the wait, but time-outs inside a task's scripts "
        "or an agent do. If scores depend on those, lower rollout.concurrency."
    )
