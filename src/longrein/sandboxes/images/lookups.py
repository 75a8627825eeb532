"""What a job has learned about its images, whichever runtime holds them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from longrein.core.errors import Fault
from longrein.core.sandbox import Blueprint

T = TypeVar("T")


class Lookups(Generic[T]):
    """Each image is looked up, fetched or built once, and one that failed is not tried again."""

    def __init__(self, find: Callable[[Blueprint], Awaitable[T]]) -> None:
        self._find = find
        self._known: dict[str, T | Fault] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, blueprint: Blueprint) -> T:
        name = repr(blueprint.image)
        async with self._locks[name]:
            if name not in self._known:
                try:
                    self._known[name] = await self._find(blueprint)
                except Fault as fault:
                    self._known[name] = fault
        if isinstance(image := self._known[name], Fault):
            raise Fault(str(image))
        return image
