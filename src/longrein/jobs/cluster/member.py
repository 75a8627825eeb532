"""One node, as the trainer sees it."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein.core.errors import Fault
from longrein.core.line import Line
from longrein.core.world import Split, Task
from longrein.jobs.cluster.node import Node
from longrein.rollout.play import Result, no_model_call

_MOST_CALLS = 100_000
_CLOSING_SECONDS = 30


class Member:
    def __init__(self, node: Mapping[str, Any]) -> None:
        self.address, self.cores, self.load = node["NodeManagerAddress"], node["Resources"]["CPU"], 0
        self.causes: dict[str, str | None] = {}
        """For each task that it has prepared, why it cannot run there."""
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor: Any = ray.remote(Node)
        self._actor = actor.options(num_cpus=0, max_concurrency=_MOST_CALLS, scheduling_strategy=there).remote()

    async def open(self, written: Mapping[str, Any]) -> None:
        await self._actor.open.remote(written)

    async def prepare(self, ids: set[str]) -> None:
        """`ids` may grow meanwhile."""
        while new := frozenset(ids - self.causes.keys()):
            self.causes |= dict.fromkeys(new) | await self._actor.prepare.remote(new)

    def can_play(self, task: Task) -> bool:
        return self.causes.get(task.id, "") is None

    async def play(self, task: Task, split: Split, line: Line) -> Result:
        """Raises RayError if the node is lost."""
        asks = self._actor.play.remote(split, task.id, line.endpoint, line.rules, line.needs_reference)
        self.load += 1
        try:
            result = await self._serve(asks, line)
        except asyncio.CancelledError:
            ray.cancel(asks)
            raise
        finally:
            self.load -= 1
        if result.outcome == "void" or line.calls:
            return result
        return Result("void", None, no_model_call(line, result.detail or result.outcome), result.usage)

    async def close(self) -> None:
        with suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._actor.close.remote(), _CLOSING_SECONDS)
        ray.kill(self._actor)

    async def _serve(self, asks: Any, line: Line) -> Result:
        with ExitStack() as stack, ExitStack() as waiting:
            async for ask in asks:
                match await ask:
                    case "amend", rules:
                        await line.amend(rules)
                        self._actor.answer.remote(line.endpoint.base_url, None)
                    case "limit", seconds:
                        stack.callback(asyncio.create_task(self._limit(line, seconds)).cancel)
                    case "waiting", True:
                        waiting.enter_context(line.waiting())
                    case "waiting", False:
                        waiting.close()
                    case "pace", pace:
                        line.set_pace(pace)
                    case "close", _:
                        line.close()
                    case "error", error:
                        raise error
                    case "result", (Result() as result, stderr):
                        line.endpoint.stderr.add(stderr.encode(errors="replace"))
                        return result
        raise RayError("it gave no result")

    async def _limit(self, line: Line, seconds: float) -> None:
        end: object
        try:
            end = await line.limit(seconds)
        except Fault as fault:
            end = fault
        self._actor.answer.remote(line.endpoint.base_url, (end, line.refusal))
