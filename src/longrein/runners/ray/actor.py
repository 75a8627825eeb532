"""The actor that plays episodes on one node. The trainer's gateway keeps their record, limits and clock."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from longrein.config.schema import load_config
from longrein.core.agent import Endpoint
from longrein.core.chat import Rules
from longrein.core.episode import Call, Outcome
from longrein.core.session import Refused
from longrein.core.world import Broken, Split
from longrein.runners.local import open_local
from longrein.system.progress import Progress
from longrein.system.yaml_text import dump
from longrein.tasks.mix import load_mix


class Node:
    async def open(self, written: Mapping[str, Any]) -> None:
        """It reads config and tasks itself, since a user's classes and generated tasks cannot be sent."""
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(dump(written), encoding="utf-8")
            config = load_config(path)
        self._tasks = {(split, task.id): task for split in get_args(Split) for task in load_mix(config, split)}
        self._lines: dict[str, _Line] = {}
        opened = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with open_local(config, recorded=False) as self._players, asyncio.TaskGroup() as self._episodes:
                opened.set_result(None)
                await asyncio.Event().wait()

        self._holder = asyncio.create_task(hold())
        done, _ = await asyncio.wait([opened, self._holder], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def prepare(self, ids: frozenset[str]) -> dict[str, str]:
        """Why some of them cannot run here."""
        tasks = [task for (_, id), task in self._tasks.items() if id in ids]
        missing = dict.fromkeys(ids - {task.id for task in tasks}, "this node does not have it")
        prepared = await self._players.prepare_each(tasks, Progress())
        return missing | {task.id: task.cause for task in prepared if isinstance(task, Broken)}

    async def play(
        self, split: Split, id: str, endpoint: Endpoint, rules: Rules, needs_reference: bool
    ) -> AsyncIterator[tuple[str, Any]]:
        """Gives what the episode asks of its Line, and last its result."""
        session = self._lines[endpoint.base_url] = _Line(endpoint, rules, needs_reference)

        async def episode() -> None:
            try:
                result = await self._players.play(self._tasks[split, id], split, session)
                session.asks.put_nowait(("result", (result, endpoint.stderr.text())))
            except Exception as error:
                session.asks.put_nowait(("error", error))

        playing = self._episodes.create_task(episode())
        try:
            while (ask := await session.asks.get())[0] not in ("result", "error"):
                yield ask
            yield ask
        finally:
            session.answers.put_nowait(("done", None))
            playing.cancel()
            del self._lines[endpoint.base_url]

    async def answer(self, base_url: str, answer: Any) -> None:
        if session := self._lines.get(base_url):
            session.answers.put_nowait(answer)

    async def close(self) -> None:
        for line in self._lines.values():
            line.answers.put_nowait(("done", None))
        self._holder.cancel()
        await asyncio.wait([self._holder])


class _Line:
    calls: Sequence[Call] = ()
    cut = False

    def __init__(self, endpoint: Endpoint, rules: Rules, needs_reference: bool) -> None:
        self.endpoint, self.rules, self.needs_reference = endpoint, rules, needs_reference
        self.refusal: Refused | None = None
        self.asks, self.answers = asyncio.Queue[tuple[str, Any]](), asyncio.Queue[Any]()

    async def update_rules(self, rules: Rules) -> None:
        self.rules = rules
        self.asks.put_nowait(("amend", rules))
        await self.answers.get()

    async def limit(self, seconds: float) -> Outcome:
        self.asks.put_nowait(("limit", seconds))
        answer: tuple[Outcome | Exception, Refused | None] = await self.answers.get()
        end, self.refusal = answer
        if isinstance(end, Exception):
            raise end
        return end

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.asks.put_nowait(("waiting", True))
        try:
            yield
        finally:
            self.asks.put_nowait(("waiting", False))

    def set_pace(self, pace: float) -> None:
        self.asks.put_nowait(("pace", pace))

    def close(self) -> None:
        self.asks.put_nowait(("close", None))
