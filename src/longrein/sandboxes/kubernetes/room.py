"""Waiting for room in a quota or on the nodes.

An episode may need a second sandbox while it holds its first, as for tests in a container of their own. Such a start
goes first. If all episodes wait for one, none will ever give room back: then one is void, and fewer run for a while.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from longrein.core.errors import Fault

log = logging.getLogger(__name__)

LONGEST_WAIT = 3600.0
"""For how many seconds a start waits while none of our pods comes or goes. It never waits six times as long."""
PAUSE = 1.0


@dataclass(eq=False)
class Place:
    """One sandbox's turn."""

    holder: "Place | None"
    """The sandbox that its episode holds already."""
    since: float = field(default_factory=time.monotonic)


_HELD = ContextVar[Place | None]("held", default=None)


class Room:
    def __init__(self) -> None:
        self._asked: set[Place] = set()
        """The episodes' first sandboxes that have a pod, or are asking for one."""
        self._placed: set[Place] = set()
        """Those of them that have a node."""
        self._second: set[Place] = set()
        """The second sandboxes that wait."""
        self._most, self._lapses = math.inf, 0.0
        self._moved = time.monotonic()
        self._queue = asyncio.Lock()
        self._has_warned = False

    @contextmanager
    def place(self) -> Iterator[Place]:
        before = _HELD.get()
        place = Place(before if before in self._placed else None)
        _HELD.set(place.holder or place)
        try:
            yield place
        finally:
            _HELD.set(before)
            self._moved = time.monotonic() if place in self._placed else self._moved
            for places in (self._asked, self._placed, self._second):
                places.discard(place)

    async def ask(self, place: Place, create: Callable[[], Awaitable[str | None]], patience: float) -> None:
        """Call `create` until it no longer returns why there is no room."""
        while True:
            while not place.holder and (self._second or len(self._asked) >= self._limit()):
                await asyncio.sleep(PAUSE)
            self._asked.update([] if place.holder else [place])
            if not (cause := await create()):
                return
            self._asked.discard(place)
            self.note_wait(place, cause, patience)
            await asyncio.sleep(PAUSE)
            if not place.holder:
                async with self._queue:  # However many wait, together they ask ten times a second.
                    await asyncio.sleep(PAUSE / 10)

    def note_wait(self, place: Place, cause: str, patience: float) -> None:
        """Raise Fault if this wait is in vain. `patience` is for how many seconds all episodes may wait together."""
        now = time.monotonic()
        if not self._has_warned:
            self._has_warned = True
            log.warning("The cluster has no room for another sandbox, so episodes wait: %s", cause)
        if now - max(place.since, self._moved) > LONGEST_WAIT or now - place.since > 6 * LONGEST_WAIT:
            raise Fault(f"the cluster has had no room for its pod for {(now - place.since) / 60:.0f} minutes: {cause}")
        if not place.holder:
            return
        if place not in self._second:
            self._second.add(place)
            self._moved = now
        if self._placed <= {second.holder for second in self._second} and now - self._moved > patience:
            self._most, self._lapses, self._moved = max(1, len(self._placed) - 1), now + LONGEST_WAIT, now
            raise Fault(f"all episodes wait for a second pod, so lower rollout.concurrency or add room: {cause}")

    def note_placed(self, place: Place) -> None:
        self._second.discard(place)
        self._placed.update([] if place.holder else [place])

    def _limit(self) -> float:
        return self._most if time.monotonic() < self._lapses else math.inf
