"""Episodes spread over the nodes, which may come and go."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from longrein.config.schema import Config
from longrein.core.errors import InputError, JobError
from longrein.core.session import GatewaySession
from longrein.core.world import Broken, Split, Task
from longrein.rollout.play import Result
from longrein.runners.ray.handle import Member
from longrein.system.background import in_background
from longrein.system.progress import Progress
from longrein.system.ray import connected, own, this_address

log = logging.getLogger(__name__)

_PULSE = 1.0


@asynccontextmanager
async def open_cluster(config: Config) -> AsyncIterator["Cluster"]:
    async with connected(), Cluster(config).running() as cluster:
        yield cluster


class Cluster:
    def __init__(self, config: Config) -> None:
        self._config, self._ids = config, set[str]()
        self._members: dict[str, Member] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Cluster"]:
        nodes, here = await _nodes(), this_address()
        if not nodes:
            raise InputError("rollout.runner: no node of the Ray cluster has a CPU for episodes")
        if self._config.gateway.is_private and any(node["NodeManagerAddress"] != here for node in nodes.values()):
            raise InputError(f"gateway.host: the other nodes must reach the gateway, so set gateway.host={here}")
        self._members = {id: Member(node) for id, node in nodes.items()}
        members = list(self._members.values())
        try:
            for member, alive in zip(members, await asyncio.gather(*map(self._open, members)), strict=True):
                if not alive:
                    self._lose(member, "it died as the job began")
            log.info("Episodes run on %s.", ", ".join(sorted(member.address for member in self._members.values())))
            async with in_background(self._keep()):
                yield self
        finally:
            await asyncio.gather(*(member.close() for member in self._members.values()))

    async def prepare_each(self, tasks: Sequence[Task], progress: Progress) -> list[Task | Broken]:
        """Every node prepares every task, and a task is played on those where that worked."""
        self._ids |= {task.id for task in tasks}
        members = list(self._members.values())
        for done, preparing in enumerate(asyncio.as_completed(map(self._prepare, members))):
            progress.count("preparing nodes", done, len(members))
            await preparing
        progress.count("preparing nodes", len(members), len(members))
        return [task if self._able(task) else Broken(task.id, self._why_not(task)) for task in tasks]

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result:
        try:
            async with asyncio.timeout(self._config.rollout.runner.grace):
                while not (able := self._able(task)):
                    await asyncio.sleep(_PULSE)
        except TimeoutError:
            return Result("void", None, "no node that can play it came back within rollout.runner.grace")
        member = min(able, key=lambda member: (member.load + 1) / member.cores)
        try:
            return await member.play(task, split, session)
        except RayError as error:
            self._lose(member, error)
            return Result("void", None, f"the node {member.address} was lost", lost=True)

    def _able(self, task: Task) -> list[Member]:
        return [member for member in self._members.values() if member.can_play(task)]

    def _why_not(self, task: Task) -> str:
        causes = (f"on {member.address}: {member.causes.get(task.id)}" for member in self._members.values())
        return next(causes, "all nodes are lost")

    async def _open(self, member: Member) -> bool:
        """Whether it lives."""
        try:
            await member.open(self._config.written())
        except RayTaskError as error:
            kind = InputError if isinstance(own(error), InputError) else JobError
            raise kind(f"the node {member.address} cannot play episodes: {own(error)}") from None
        except RayError as error:
            log.debug("The actor on %s did not start: %s", member.address, error)
            return False
        return True

    async def _prepare(self, member: Member) -> None:
        try:
            await member.prepare(self._ids)
        except RayError as error:
            self._lose(member, error)

    def _lose(self, member: Member, error: object) -> None:
        for id in [id for id, known in self._members.items() if known is member]:
            log.warning("The node %s is lost: %s", member.address, str(own(error)).strip().partition("\n")[0])
            del self._members[id]

    async def _keep(self) -> None:
        """Take in new nodes, and those whose actor died."""
        joining: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_PULSE)
                nodes = await _nodes()
                for id in self._members.keys() - nodes.keys():
                    self._lose(self._members[id], "it has left the cluster")
                for id in nodes.keys() - self._members.keys() - {id for id, task in joining.items() if not task.done()}:
                    joining[id] = group.create_task(self._join(id, Member(nodes[id])))

    async def _join(self, id: str, member: Member) -> None:
        try:
            if not await self._open(member):
                return
        except (InputError, JobError) as error:
            log.warning("%s", str(error).partition("\n")[0])
            await asyncio.sleep(self._config.rollout.runner.grace)  # before the next try
            return
        self._members[id] = member
        await self._prepare(member)
        log.info("The node %s has joined.", member.address)


async def _nodes() -> dict[str, Any]:
    nodes = await asyncio.to_thread(ray.nodes)
    return {node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get("CPU")}
