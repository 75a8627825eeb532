"""Playing an episode's calls back to an agent in a fresh World. That rebuilds its files, its processes and its memory.

A branch replays the first calls and samples the rest. Grading a run again replays them all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from longrein.core.chat import Request, Responder, Response, Rules, dump_json
from longrein.core.episode import AFTER_CALLS, UNPARSED, Call, Departure, Episode, Message, Parent
from longrein.core.session import CONTEXT_FULL, Refused, derive_seed
from longrein.runs.conversation import shared_messages

_EXCERPT = 80


@dataclass(frozen=True)
class Playback:
    """What an episode starts from."""

    record: Episode
    parent: Parent
    rules: Rules
    """They have the parent's seed, so the agent's prompt and the World are drawn as they were."""

    @classmethod
    def of(cls, record: Episode, calls: int, rules: Rules, *, is_stored: bool = True) -> "Playback":
        """`rules` has the seed of the run that played the record."""
        own_seed = episode_seed(rules.seed, record.split, record.step, record.task, record.group, record.sample)
        seed = record.parent.seed if record.parent else own_seed
        step, group, sample = (record.step, record.group, record.sample) if is_stored else (None, None, None)
        replies = record.user_replies
        if calls < len(record.calls):
            replies = [reply for reply in replies if reply.get(AFTER_CALLS, math.inf) <= calls]
        return cls(record, Parent(step, group, sample, calls, seed), replace(rules, seed=seed, user_replies=replies))


def episode_seed(seed: int, split: str, step: int, task: str, group: int, sample: int) -> int:
    return derive_seed(seed, split, step, task, group, sample)


class PlaybackResponder(Responder):
    """Answers one attempt's calls from the record, up to the fork, and passes the others on."""

    def __init__(self, playback: Playback, live: Responder, seed: int) -> None:
        """Siblings share their rules, so `seed` makes their samples differ."""
        self._record, self._fork = playback.record, playback.parent.calls
        self._live, self._seed = live, seed
        self._unused = dict(enumerate(playback.record.calls))
        self._others = [call for call in playback.record.other_calls if call.after_calls <= self._fork]
        self._left = self._fork
        """How many calls before the fork have not been asked for."""
        self._is_past_fork = False
        self._difference: tuple[int, str, str, str] | None = None
        self.native_tools, self.context, self.needs_reference = live.native_tools, live.context, live.needs_reference
        self.decode, self.has_response_template = live.decode, live.has_response_template
        self.sees_images = live.sees_images

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        number = None if self._is_past_fork else self._matching(request)
        if number is not None:
            differences = _differences(self._unused[number], request)
            self._difference = self._difference or next(((len(request.earlier), *d) for d in differences), None)
            if number < self._fork:
                self._left -= 1
                return _again(self._unused.pop(number), request)
        if self._is_whole:
            code = {"context_full": CONTEXT_FULL, "timeout": "timeout"}.get(self._record.outcome, "max_calls")
            raise Refused(f"The stored episode has only {self._fork} model calls.", code)
        self._is_past_fork = not self._left
        return await self._live.respond(request, rules, derive_seed(self._seed, seed))

    def recorded_reply(self, model: str, request: Request) -> Message | None:
        for call in self._others:
            is_same = (
                len(call.messages) - 1 == len(request.messages) == shared_messages(call.messages, request.messages)
            )
            if is_same and (call.model, call.kind) == (model, "chat"):
                self._others.remove(call)
                return call.messages[-1]
        return None

    async def check_images(self, request: Request) -> None:
        await self._live.check_images(request)

    def count_tokens(self, request: Request) -> int:
        return self._live.count_tokens(request)

    def departure(self, episode: Episode) -> Departure | None:
        """Find where the episode that it has answered was first not as its record, up to the fork."""
        if self._difference:
            return Departure(episode.task, episode.sample, *self._difference)
        has_same_end = self._record.outcome in (episode.outcome, "void")
        if not self._left and (has_same_end if self._is_whole else self._is_past_fork):
            return None
        was, now = (f"{each.outcome} after {len(each.calls)} calls" for each in (self._record, episode))
        return Departure(episode.task, episode.sample, len(episode.calls), "the end", was, now)

    @property
    def _is_whole(self) -> bool:
        return self._fork == len(self._record.calls)

    def _matching(self, request: Request) -> int | None:
        """Find the recorded call that a request stands for, since subagents may ask in another order than before.

        It has the same tools and the same replies so far, and of those calls the most equal messages. A request that
        fits none is new, and is sampled. Where there is nothing to sample from, the stored replies go on in order.
        """
        fitting = [number for number, call in self._unused.items() if _fits(call, request)]
        if not fitting:
            return next(iter(self._unused), None) if self._is_whole else None
        if len(fitting) == 1:
            return fitting[0]
        return min(fitting, key=lambda number: sum(1 for _ in _differences(self._unused[number], request)))


def _fits(call: Call, request: Request) -> bool:
    if len(call.messages) != len(request.messages) + 1 or _names(call.tools) != _names(request.tools):
        return False
    was, now = (_replies(messages) for messages in (call.messages[:-1], request.messages))
    return shared_messages(was, now) == len(was) == len(now)


def _names(tools: Sequence[Message]) -> set[str]:
    return {tool["function"]["name"] for tool in tools}


def _replies(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message["role"] == "assistant"]


def _again(call: Call, request: Request) -> Response:
    """The tokens stay the parent's, with their logprobs. The messages are those that the agent has sent now."""
    reply = {key: value for key, value in call.messages[-1].items() if key != UNPARSED}
    usage = (len(call.prompt), len(call.reply.ids))
    response = Response.without_tokens(request, reply, cut=call.cut, usage=usage)
    again = replace(call, messages=response.call.messages, tools=request.tools, replayed=True)
    return replace(response, call=again, unparsed_call=UNPARSED in call.messages[-1])


def _differences(call: Call, request: Request) -> Iterator[tuple[str, str, str]]:
    if list(call.tools) != list(request.tools):
        yield "the tools", *_excerpts(call.tools, request.tools)
    for number, pair in enumerate(zip(call.messages[:-1], request.messages, strict=False), 1):
        if pair[0] != pair[1] and (was := _plain(pair[0])) != (now := _plain(pair[1])):
            texts = (was.get("content"), now.get("content"))
            yield f"message {number} ({now['role']})", *_excerpts(*(texts if texts[0] != texts[1] else (was, now)))


def _plain(message: Message) -> dict[str, Any]:
    """Drop the ids of tool calls, which are new each time. Any other change is a departure."""
    plain = {key: value for key, value in message.items() if value and key not in ("tool_call_id", UNPARSED)}
    return {**plain, "tool_calls": [call["function"] for call in plain.get("tool_calls", ())]}


def _excerpts(*values: Any) -> tuple[str, str]:
    was, now = (value if isinstance(value, str) else dump_json(value or "").decode() for value in values)
    same = next((index for index, pair in enumerate(zip_longest(was, now)) if pair[0] != pair[1]), 0)
    start = max(0, same - _EXCERPT // 4)
    return was[start : start + _EXCERPT], now[start : start + _EXCERPT]
