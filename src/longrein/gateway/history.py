"""Rearranging the messages that a chat template would refuse or drop, so that the model sees all of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from longrein.core.chat import tool_call
from longrein.core.episode import Message
from longrein.core.images import concatenated
from longrein.gateway import probe


class Arranger:
    """Rearranges messages for one template. Those that the template shows as they are given stay as they are."""

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        """`render` gives the template's prompt for some messages, or an empty text if it refuses them."""
        chat: list[Message] = [probe.QUESTION, probe.ONE_CALL, probe.RESULTS[0], probe.ANSWER, probe.QUESTION]
        rules = probe.SYSTEM["content"]
        more = {"role": "system", "content": "More rules."}
        self._system_after: set[str | None] = set()
        """The roles that a system message may follow. None is the start of the conversation."""
        if rules in render([probe.SYSTEM, probe.QUESTION]):
            self._system_after.add(None)
            for place, role in ((0, "system"), (1, "user"), (3, "tool"), (4, "assistant")):
                text = render([probe.SYSTEM, *chat[:place], more, *chat[place:]])
                if rules in text and more["content"] in text:
                    self._system_after.add(role)

        def shows(*messages: Message) -> bool:
            text = render(messages)
            return bool(text) and all(message["content"] in text for message in messages)

        again = {"role": "user", "content": "Second question."}
        self._must_join: set[tuple[str, str]] = set()
        """The roles of two messages in a row that the template takes only as one."""
        for pair, messages in (
            (("user", "user"), [probe.QUESTION, again]),
            (("tool", "user"), [*chat[:3], again]),
            (("assistant", "assistant"), [probe.QUESTION, probe.ANSWER, {**again, "role": "assistant"}, chat[-1]]),
        ):
            if not shows(*messages):
                self._must_join.add(pair)
        self._needs_user_first = not (shows(probe.ANSWER, probe.QUESTION) and shows(*chat[1:3]) and shows(probe.SYSTEM))

        # Some templates put a text between quotes as it is, and no parser can read one back that has such a quote.
        tricky = "a'b\"c\\d"
        written = render([probe.QUESTION, {**probe.ONE_CALL, "tool_calls": [_with_text(tricky)]}, probe.RESULTS[0]])
        self._bare_quote = next((quote for quote in "'\"" if f"text={quote}{tricky}{quote}" in written), None)

        self._parallel_calls = probe.VALUES[1] in render([probe.QUESTION, probe.TWO_CALLS, *probe.RESULTS])
        # gpt-oss refuses text beside a thought and a call. Gemma 4 puts it after the result, and ends its turn there.
        text = render([probe.QUESTION, {**probe.ONE_CALL, **probe.THOUGHT, **probe.ANSWER}, probe.RESULTS[0]])
        self._text_with_calls = text.find(probe.ANSWER["content"]) < text.find(probe.RESULTS[0]["content"])

    def arrange(self, messages: Sequence[Message]) -> list[Message]:
        arranged = self._alternating(self._place_systems(_results_in_order(messages)))
        return [self.reply(each) for each in self.turns(arranged)]

    def turns(self, messages: Sequence[Message]) -> list[Message]:
        """Where the template takes one call in a reply, give each call a reply of its own, and its result after it."""
        return list(messages if self._parallel_calls else _one_by_one(_results_in_order(messages)))

    def reply(self, message: Message) -> Message:
        """Put a message's thought and its calls' arguments in the form that the template writes whole."""
        message = self._with_thought(message)
        if not (self._bare_quote and message.get("tool_calls")):
            return message
        return {**message, "tool_calls": [_escaped(call, self._bare_quote) for call in message["tool_calls"]]}

    def _alternating(self, messages: Sequence[Message]) -> list[Message]:
        """Join the messages that may not follow each other, and put an empty one of the user's first if need be."""
        placed: list[Message] = []
        for message in messages:
            if placed and (placed[-1]["role"], message["role"]) in self._must_join:
                placed[-1] = _as_one(placed[-1], message)
            else:
                placed.append(message)
        first = len(list(takewhile(lambda each: each["role"] == "system", placed)))
        if self._needs_user_first and [each["role"] for each in placed[first : first + 1]] != ["user"]:
            placed.insert(first, {"role": "user", "content": ""})
        return placed

    def _place_systems(self, messages: Sequence[Message]) -> list[Message]:
        """A system message joins the message before it or, after the assistant's, the one that follows.

        It is never moved to the top: each prompt would then differ from the last one from its start.
        """
        placed: list[Message] = []
        joins_next = False
        for message in messages:
            role = message["role"]
            last = placed[-1]["role"] if placed else None
            if joins_next and role in ("user", "tool"):
                placed[-1] = {**message, "content": _joined(placed[-1]["content"], message["content"])}
            elif role != "system" or (last in self._system_after and not joins_next):
                placed.append(message)
            elif last in (None, "assistant"):
                placed.append({"role": "user", "content": message["content"]})
                joins_next = True
            else:
                placed[-1] = {**placed[-1], "content": _joined(placed[-1]["content"], message["content"])}
            joins_next = joins_next and role == "system"
        return placed

    def _with_thought(self, message: Message) -> Message:
        thought = message.get("reasoning_content")
        if message.get("tool_calls") and not self._text_with_calls:
            thought = _joined(thought, message["content"])
            message = {**message, "content": ""}
        # Templates read a thought from either key.
        return {**message, "reasoning_content": thought, "thinking": thought} if thought else message


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """The APIs bind a result to its call by an id, and most templates by its place. So results follow their calls."""
    ordered = list(messages)
    for place, message in enumerate(messages):
        if not (ids := [call.get("id") for call in message.get("tool_calls") or ()]):
            continue
        following = (messages[at] for at in range(place + 1, len(messages)))
        later = list(takewhile(lambda each: each["role"] != "assistant", following))
        results = [each for each in later if each["role"] == "tool"]
        if all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered[place + 1 : place + 1 + len(later)] = [*results, *(each for each in later if each["role"] != "tool")]
    return ordered


def _as_one(first: Message, second: Message) -> Message:
    joined = {**second, **first, "content": _joined(first["content"], second["content"])}
    if thought := _joined(first.get("reasoning_content"), second.get("reasoning_content")):
        joined["reasoning_content"] = thought
    if calls := [*(first.get("tool_calls") or ()), *(second.get("tool_calls") or ())]:
        joined["tool_calls"] = calls
    return joined


def _with_text(text: str) -> dict[str, Any]:
    return tool_call(probe.TOOL["function"]["name"], {"text": text}, probe.CALLS[0]["id"])


def _escaped(call: Mapping[str, Any], quote: str) -> dict[str, Any]:
    escapes = str.maketrans({"\\": "\\\\", quote: f"\\{quote}"})
    given = call["function"]["arguments"].items()
    arguments = {key: value.translate(escapes) if isinstance(value, str) else value for key, value in given}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _one_by_one(messages: Sequence[Message]) -> Iterator[Message]:
    """Each of a message's calls becomes a message of its own, and its result follows it."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[place : place + len(calls)]))
        place += len(results)
        for number, call in enumerate(calls):
            yield {**({"role": "assistant", "content": ""} if number else message), "tool_calls": [call]}
            yield from results[number : number + 1]


def _joined(*texts: str | None) -> str:
    return concatenated([piece for text in texts if text for piece in ("\n\n", text)][1:])
