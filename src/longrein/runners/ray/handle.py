"""One node, as the trainer sees it."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein.core.errors import Fault
from longrein.core.session import GatewaySession
from longrein.core.world import Split, Task
from longrein.rollout.play import Result, no_model_call
from longrein.runners.ray.actor import Node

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

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result:
        """Raises RayError if the node is lost."""
        asks = self._actor.play.remote(split, task.id, session.endpoint, session.rules, session.needs_reference)
        self.load += 1
        try:
            result = await self._serve(asks, session)
        except asyncio.CancelledError:
            ray.cancel(asks)
            raise
        finally:
            self.load -= 1
        if result.outcome == "void" or session.calls:
            return result
        return Result("void", None, no_model_call(session, result.detail or result.outcome), result.usage)

    async def close(self) -> None:
        with suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._actor.close.remote(), _CLOSING_SECONDS)
        ray.kill(self._actor)

    async def _serve(self, asks: Any, session: GatewaySession) -> Result:
        with ExitStack() as stack, ExitStack() as waiting:
            async for ask in asks:
                match await ask:
                    case "amend", rules:
                        await session.update_rules(rules)
                        self._actor.answer.remote(session.endpoint.base_url, None)
                    case "limit", seconds:
                        stack.callback(asyncio.create_task(self._limit(session, seconds)).cancel)
                    case "waiting", True:
                        waiting.enter_context(session.waiting())
                    case "waiting", False:
                        waiting.close()
                    case "pace", pace:
                        session.set_pace(pace)
                    case "close", _:
                        session.close()
                    case "error", error:
                        raise error
                    case "result", (Result() as result, stderr):
                        session.endpoint.stderr.add(stderr.encode(errors="replace"))
                        return result
        raise RayError("it gave no result")

    async def _limit(self, session: GatewaySession, seconds: float) -> None:
        end: object
        try:
            end = await session.limit(seconds)
        except Fault as fault:
            end = fault
        self._actor.answer.remote(session.endpoint.base_url, (end, session.refusal))
