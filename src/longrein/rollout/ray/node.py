"""One node: the actor that plays episodes there, and its handle. The trainer's gateway keeps their records."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_args
from weakref import WeakSet

import aiohttp
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein.core.masking import Secret, add_secrets, known_secrets
from longrein.core.session import GatewaySession
from longrein.core.world import Broken, Split
from longrein.rollout.mix import TaskRef, load_mix
from longrein.rollout.play import Result
from longrein.rollout.remote_session import RemoteSession
from longrein.rollout.runner import Local, RolloutSetup
from longrein.system.heap import fewer_collections
from longrein.system.ray import unwrap
from longrein.system.running import Progress

_MAX_CONCURRENCY = 100_000
_CLOSING_SECONDS = 30


class NodeActor:
    async def open(self, remake: Callable[[], RolloutSetup]) -> list[Secret]:
        """A node reads config and tasks itself, since a user's classes and generated tasks cannot be sent.

        Return the node's secrets, which the trainer's gateway must hide too.
        """
        setup = remake()
        self._tasks = {(split, task.id): task for split in get_args(Split) for task in load_mix(setup.parts, split)}
        self._episodes = WeakSet[asyncio.Task[Result]]()
        opened = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
            async with http as self._http, Local().open(setup) as self._runner:
                opened.set_result(None)
                with fewer_collections():
                    await asyncio.Event().wait()

        self._holder = asyncio.create_task(hold())
        done, _ = await asyncio.wait([opened, self._holder], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        return known_secrets()

    async def prepare(self, ids: frozenset[str]) -> dict[str, str]:
        """Prepare these tasks. Return the cause for each one that cannot run on this node."""
        tasks = [task for (_, id), task in self._tasks.items() if id in ids]
        missing = dict.fromkeys(ids - {task.id for task in tasks}, "this node does not have it")
        prepared = await self._runner.prepare(tasks, Progress())
        return missing | {task.id: task.cause for task in prepared if isinstance(task, Broken)}

    async def play(self, split: Split, id: str, session: RemoteSession) -> tuple[Result, str]:
        """Play one episode. Return its result and the agent's stderr."""
        session.http = self._http
        self._episodes.add(episode := asyncio.create_task(self._runner.play(self._tasks[split, id], split, session)))
        return await episode, session.endpoint.stderr.text()

    async def close(self) -> None:
        for episode in self._episodes:
            episode.cancel()
        await asyncio.gather(*self._episodes, return_exceptions=True)
        self._holder.cancel()
        await asyncio.wait([self._holder])


class NodeHandle:
    def __init__(self, node: Mapping[str, Any]) -> None:
        self.address, self.cores, self.load = node["NodeManagerAddress"], node["Resources"]["CPU"], 0
        self.causes: dict[str, str | None] = {}
        """For each task that it has prepared, why it cannot run there."""
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor: Any = ray.remote(NodeActor)
        self._actor = actor.options(num_cpus=0, max_concurrency=_MAX_CONCURRENCY, scheduling_strategy=there).remote()

    async def open(self, remake: Callable[[], RolloutSetup]) -> None:
        add_secrets(await self._actor.open.remote(remake))

    async def prepare(self, ids: set[str]) -> None:
        """`ids` may grow meanwhile."""
        while new := frozenset(ids - self.causes.keys()):
            self.causes |= dict.fromkeys(new) | await self._actor.prepare.remote(new)

    def can_play(self, task: TaskRef) -> bool:
        return self.causes.get(task.id, "") is None

    async def play(self, task: TaskRef, split: Split, session: GatewaySession) -> Result:
        """Raises RayError if the node is lost."""
        remote = RemoteSession(session.endpoint, session.rules, session.needs_reference, session.control_url)
        episode = self._actor.play.remote(split, task.id, remote)
        self.load += 1
        try:
            played: tuple[Result, str] = await episode
        except asyncio.CancelledError:
            ray.cancel(episode)
            raise
        except RayTaskError as error:
            raise unwrap(error) from None
        finally:
            self.load -= 1
        session.endpoint.stderr.add(played[1].encode(errors="replace"))
        return played[0]

    async def close(self) -> None:
        with suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._actor.close.remote(), _CLOSING_SECONDS)
        ray.kill(self._actor)
