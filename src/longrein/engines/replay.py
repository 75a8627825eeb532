"""The engine `replay` answers each call with the reply that a stored episode got, so that `eval` can grade it again."""

import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from cachetools import LRUCache

from longrein.core.chat import ChatBackend, Request, Responder, Response, Rules, dump_json
from longrein.core.episode import UNPARSED, Call, Episode, Message
from longrein.core.errors import Fault, InputError
from longrein.core.session import CONTEXT_FULL, Refused, derive_seed
from longrein.core.settings import LocalPath
from longrein.envs.loading import first_few
from longrein.rollout.mix import TaskRef
from longrein.rollout.scheduler import Round
from longrein.runs.conversation import shared_messages
from longrein.runs.database import Database
from longrein.runs.folder import RunFolder
from longrein.runs.tokenizer import find_tokenizer, has_response_template

log = logging.getLogger(__name__)

_EXCERPT = 80
_HELD_EPISODES = 256


@dataclass(frozen=True)
class Departure:
    """The first place at which a replayed episode was not as its record."""

    task: str
    sample: int
    call: int
    """The call's number counts from 0."""
    what: str
    was: str
    now: str


class Replay(ChatBackend):
    kind: str = "replay"
    run: LocalPath
    """The folder of the training run or the eval whose episodes are played again. It is only read."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Responder]:
        with self._folder.reading() as database:
            yield _ReplayResponder(self._folder, database, self._folder.stored_config())

    def pinned(self) -> "Replay":
        """A folder of evals stands for its latest, which is about to be the replay itself."""
        return self.model_copy(update={"run": self._folder.path})

    def recorded(self, tasks: Sequence[TaskRef]) -> list[TaskRef]:
        """Keep the tasks that the run has played."""
        with self._folder.reading() as database:
            latest = database.latest_episodes()
        if len(missing := [str(task.id) for task in tasks if str(task.id) not in latest]) == len(tasks):
            raise InputError(f"engine.run: {self.run} has no episode of any task of env.val")
        if missing:
            log.warning("%s has no episode of these tasks, which are left out: %s", self.run, first_few(missing))
        return [task for task in tasks if str(task.id) in latest]

    def round_of(self, round: Round) -> Round:
        """Each task gets the episodes of its latest validation, or else training step, with their seeds."""
        seed, recorded = self._folder.stored_config().get("seed", 0), {}
        with self._folder.reading() as database:
            latest = database.latest_episodes()
            for task in round.tasks:
                for sample, row in enumerate(latest[str(task.id)]):
                    recorded[str(task.id), sample] = replace(
                        round.rules,
                        seed=derive_seed(seed, row["split"], row["step"], task.id, row["group_index"], row["sample"]),
                        progress=(row["step"], round.rules.progress[1]),
                        replays=row["id"],
                        user_replies=database.messages("user_replies", row["id"]),
                    )
        return replace(round, recorded=recorded)

    def departures(self, round: Round, episodes: Iterable[Episode]) -> list[Departure]:
        found = []
        with self._folder.reading() as database:
            for episode in episodes:
                old = database.episode(round.recorded[episode.task, episode.sample].replays or 0)
                if first := next(_differences(old, episode), None):
                    found.append(Departure(episode.task, episode.sample, *first))
        return found

    @property
    def _folder(self) -> RunFolder:
        try:
            return RunFolder(self.run).readable()
        except InputError as error:
            raise InputError(f"engine.run: {error}") from None


class _ReplayResponder(Responder):
    def __init__(self, run: RunFolder, database: Database, config: Mapping[str, Any]) -> None:
        self._database, self._episodes = database, LRUCache[int, Episode](_HELD_EPISODES)
        self.native_tools = bool(database.select("SELECT 1 FROM calls WHERE tools != '[]' LIMIT 1"))
        self.sees_images = database.images.exists()
        self.context = config.get("rollout", {}).get("max_context")
        if database.select("SELECT 1 FROM calls WHERE length(reply) LIMIT 1") and (tokenizer := find_tokenizer(run)):
            self.decode = lambda ids, skip_special_tokens=False: tokenizer.decode(list(ids), skip_special_tokens)
            self.has_response_template = has_response_template(run)

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        if rules.replays is None:
            raise Fault("the engine replay serves only `longrein eval`")
        if rules.replays not in self._episodes:
            self._episodes[rules.replays] = self._database.episode(rules.replays)
        episode = self._episodes[rules.replays]
        unused = list(episode.calls)
        for earlier in request.earlier:
            unused.remove(_matching(unused, earlier.messages[:-1]))
        if not unused:
            code = {"context_full": CONTEXT_FULL, "timeout": "timeout"}.get(episode.outcome, "max_calls")
            raise Refused(f"The stored episode has only {len(episode.calls)} model calls.", code)
        call = _matching(unused, request.messages)
        reply = {key: value for key, value in call.messages[-1].items() if key != UNPARSED}
        usage = (len(call.prompt), len(call.reply.ids))
        response = Response.without_tokens(request, reply, cut=call.cut, usage=usage)
        again = replace(call, messages=response.call.messages, tools=request.tools)
        return replace(response, call=again, unparsed_call=UNPARSED in call.messages[-1])


def _matching(calls: Sequence[Call], messages: Sequence[Message]) -> Call:
    """Subagents may ask in another order than before. With no call that fits, the next one is taken."""
    alike = [call for call in calls if len(call.messages) == len(messages) + 1]
    same_end = [call for call in alike if shared_messages(call.messages[-2:-1], messages[-1:])]
    if len(same_end) == 1:
        return same_end[0]
    return next((call for call in same_end if shared_messages(call.messages, messages) == len(messages)), calls[0])


def _differences(old: Episode, new: Episode) -> Iterator[tuple[int, str, str, str]]:
    unused = list(old.calls)
    for number, call in enumerate(new.calls):
        unused.remove(before := _matching(unused, call.messages[:-1]))
        if before.tools != call.tools:
            yield number, "the tools", *_excerpts(before.tools, call.tools)
        for index, (was, now) in enumerate(zip(_plain(before.messages), _plain(call.messages), strict=False)):
            if was != now:
                texts = (was.get("content"), now.get("content"))
                shown = texts if texts[0] != texts[1] else (was, now)
                yield number, f"message {index + 1} ({now['role']})", *_excerpts(*shown)
    if unused or (old.outcome != new.outcome and old.outcome != "void"):
        ends = (f"{each.outcome} after {len(each.calls)} calls" for each in (old, new))
        yield len(new.calls), "the end", next(ends), next(ends)


def _plain(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Drop the ids of tool calls, which are new each time. Any other change is a departure."""
    plain = [{k: v for k, v in message.items() if v and k not in ("tool_call_id", UNPARSED)} for message in messages]
    return [{**m, "tool_calls": [call["function"] for call in m.get("tool_calls", ())]} for m in plain]


def _excerpts(*values: Any) -> tuple[str, str]:
    was, now = (value if isinstance(value, str) else dump_json(value or "").decode() for value in values)
    same = next((index for index, pair in enumerate(zip_longest(was, now)) if pair[0] != pair[1]), 0)
    start = max(0, same - _EXCERPT // 4)
    return was[start : start + _EXCERPT], now[start : start + _EXCERPT]
