"""An episode's calls as a conversation for people, in which each message stands once. Training uses none of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from longrein.core.episode import Call, Message


@dataclass
class Branch:
    kind: Literal["main", "subagent", "compaction", "edit"]
    parent: int | None
    """The branch that was under way when it began."""
    kept: int
    """How many of an earlier branch's messages it starts with."""


@dataclass
class Turn:
    """What one call added."""

    branch: int
    call: int
    messages: Sequence[Message]


def conversation(calls: Sequence[Call]) -> tuple[list[Branch], list[Turn]]:
    """A call that does not continue a branch begins one. If its parent goes on later, it was a subagent's."""
    branches: list[Branch] = []
    histories: list[Sequence[Message]] = []
    turns: list[Turn] = []
    for number, call in enumerate(calls):
        matches = [(_shared(history, call.messages[:-1]), place) for place, history in enumerate(histories)]
        continued = [(kept, place) for kept, place in matches if kept == len(histories[place])]
        kept, place = max(continued or matches, default=(0, 0))
        if not continued:
            shorter = bool(turns) and len(call.messages) < len(histories[turns[-1].branch]) + 2
            kind: Any = "compaction" if shorter else "edit" if turns else "main"
            place = len(branches)
            branches.append(Branch(kind, turns[-1].branch if turns else None, kept))
            histories.append(())
        histories[place] = call.messages
        turns.append(Turn(place, number, call.messages[kept:]))
    first, last = {turn.branch: turn.call for turn in reversed(turns)}, {turn.branch: turn.call for turn in turns}
    for place, branch in enumerate(branches):
        if any(first[other] < first[place] < last[other] for other in range(place)):
            branch.kind = "subagent"
    return branches, turns


def _shared(a: Sequence[Message], b: Sequence[Message]) -> int:
    return sum(1 for _ in takewhile(lambda pair: _gist(pair[0]) == _gist(pair[1]), zip(a, b, strict=False)))


def _gist(message: Message) -> object:
    """A harness sends a reply back with ids, often without its reasoning, and with other spaces around it."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], (message.get("content") or "").strip(), calls
