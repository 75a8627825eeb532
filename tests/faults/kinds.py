"""Kinds of a user's own, for whole jobs."""

import os
from contextlib import asynccontextmanager
from typing import ClassVar

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint
from longrein.engines.embedded import Embedded
from tests.letters import Letters


class Boxed(Letters):
    """Each episode holds a sandbox with a process in it."""

    needs_sandbox: ClassVar[bool] = True

    @asynccontextmanager
    async def open(self, task, runtime):
        async with runtime.start(Blueprint(HOST)) as box, box.spawn(["sleep", "600"]), super().open(task, box) as world:
            yield world


class Fragile(Embedded):
    """While the variable LOST_AT is set, it is lost from that version of the weights on."""

    @asynccontextmanager
    async def open(self, model):
        async def lost(prompt, sampling):
            raise Fault("the engine is gone")

        async def update(weights):
            await take(weights)
            if str(weights.version) == os.environ.get("LOST_AT"):
                engine.generate = lost

        async with super().open(model) as engine:
            take, engine.update = engine.update, update
            yield engine
