"""A gateway session: it counts and records calls, and keeps the agent's clock."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat, takewhile
from typing import Any, TypeVar

from longrein.core.agent import Endpoint
from longrein.core.chat import Request, Responder, Response, Rules
from longrein.core.engine import Unsampled
from longrein.core.episode import UNPARSED, Call, Message, OtherCall, Outcome, RefusedRequest
from longrein.core.errors import Fault, InputError
from longrein.core.masking import masked
from longrein.core.sandbox import MAX_OUTPUT, Output
from longrein.core.session import CONTEXT_FULL, HUNG_UP, TOO_LATE, Refused, derive_seed, too_late
from longrein.core.tokens import Prefixes
from longrein.gateway.limits import template_wishes, warn_ignored
from longrein.system.clock import Clock

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_REFUSALS = 32
"""An agent that trims its history bit by bit needs several refusals in a row; one that needs more is in a loop."""
_MAX_STORED = 1000
_MAX_OTHER_CALLS = 1000
"""The clock stands while another model answers, so those calls need a limit too."""
_ENDED = "episode_ended"
_PATIENCE = 4.0
"""The least patient of the common clients, httpx, waits for 5 seconds. An earlier hang-up is the agent's own doing."""


class RecordingSession:
    def __init__(self, endpoint: Endpoint, rules: Rules, responder: Responder, control_url: str | None = None) -> None:
        self.endpoint = endpoint
        self.rules = rules
        self.responder = responder
        self.needs_reference = responder.needs_reference
        self.sees_images = responder.sees_images
        self.control_url = control_url
        self.stored: dict[str, Any] = {}
        """A dialect keeps here what later requests may refer to."""
        self.calls: list[Call] = []
        self.other_calls: list[OtherCall] = []
        self.mistake: InputError | None = None
        """What the agent's requests have shown to be wrong with the config. It ends the job."""
        self.refused: list[RefusedRequest] = []
        self.refusal: Refused | None = None
        self.was_called = False
        self.cut = False
        self.pace = 1.0
        self._clock: Clock | None = None
        self._refusals = 0
        self._hang_ups = 0
        self._waiting_since = 0.0
        """When the agent last had a reply, or last asked with no other call under way."""
        self._paused = False
        self._in_flight: dict[int, asyncio.Task[Response]] = {}  # by the call's number
        self._passed_on: set[asyncio.Task[Any]] = set()
        self.unanswered: Sequence[Message] = ()
        self._prompts = Prefixes()
        self._answered: set[int] = set()
        self._end: Outcome | Fault | None = None
        self._changed: asyncio.Future[None] | None = None

    @property
    def answered(self) -> int:
        return len(self.calls)

    async def refresh(self) -> None:
        pass

    async def update_rules(self, rules: Rules) -> None:
        self.rules = rules

    async def answer(self, request: Request) -> Response:
        """Cancelling stops the generation and records nothing, so the agent's retry takes the call's place."""
        taken = self._answered | self._in_flight.keys()
        if len(taken) == self.rules.max_calls:
            self._note_unanswered(request)
            self._finish("max_calls")
            raise Refused(f"The episode has made all its {self.rules.max_calls} model calls.", "max_calls")
        if self._end:
            raise Refused("The episode has ended.", _ENDED)
        number = min(set(range(len(taken) + 1)) - taken)
        seed = derive_seed(self.rules.seed, number)
        renaming = Renaming(self.rules.tool_names)
        request = replace(self._without_secrets(renaming.for_model(request)), earlier=self.calls)
        if not self.responder.decode:
            for field, _ in template_wishes(request):
                warn_ignored(field, "It is ignored, since this engine has no chat template here.")
        asked = time.monotonic()
        if not self._in_flight:
            self._waiting_since = asked
        self._in_flight[number] = asyncio.create_task(self.responder.respond(request, self.rules, seed))
        self._note_change()
        try:
            response = await self._in_flight[number]
        except Refused as refusal:
            self._note_unanswered(request)
            if refusal.code in ("timeout", "max_calls"):  # A replay has come to the end of its record.
                self._finish("timeout" if refusal.code == "timeout" else "max_calls")
            raise
        except asyncio.CancelledError:
            self._note_hang_up()
            raise
        except Exception as error:
            log.debug("A model call failed.", exc_info=True)
            fault = error if isinstance(error, Fault) else Fault(f"the gateway failed: {error!r}")
            self._finish(fault)
            raise fault from None
        finally:
            del self._in_flight[number]
            self._note_change()
        self._answered.add(number)
        self._waiting_since = time.monotonic()
        call = replace(response.call, times=(asked, time.monotonic()), cut=response.cut)
        if response.unparsed_call:  # Only the record is marked, and not what the agent gets.
            call = _with_reply(call, {**response.message, UNPARSED: True})
        self._record(_without_secret_reply(call))
        self.was_called = True
        self.cut = self.cut or response.cut
        return renaming.for_agent(response if request.parallel_tool_calls else _with_first_call(response))

    async def wait_for_other_model(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """As with the policy, the wait is not the agent's time, and an outage makes the episode void."""
        if len(self.other_calls) >= _MAX_OTHER_CALLS and self.rules.max_calls:
            self._finish("max_calls")
        if self._end:
            raise Refused("The episode has ended.", _ENDED)
        self._passed_on.add(asking := asyncio.create_task(ask()))
        self._note_change()
        try:
            return await asking
        except Fault as fault:
            self._finish(fault)
            raise
        finally:
            self._passed_on.remove(asking)
            self._note_change()

    def end_job(self, mistake: InputError) -> None:
        self.mistake = mistake
        self._finish(Fault(str(mistake)))

    async def count_tokens(self, request: Request) -> int:
        await self.responder.check_images(request)
        return self.responder.count_tokens(Renaming(self.rules.tool_names).for_model(request))

    def record_refusal(self, refusal: Refused) -> None:
        if refusal.code == _ENDED and self.refusal:  # The one that ended it says more.
            return
        self.refusal = refusal
        self._refusals += 1
        if self._refusals >= _MAX_REFUSALS and self.rules.max_calls:
            self._finish("context_full" if refusal.code == CONTEXT_FULL else "agent_error")

    def store_refused(self, route: str, code: str, cause: str, body: bytes) -> None:
        """Requests after the episode's end are left out, since its outcome accounts for them."""
        if not self._end and len(self.refused) < _MAX_STORED:
            kept = Output(MAX_OUTPUT)
            kept.add(body)
            self.refused.append(RefusedRequest(len(self.calls), route, code, cause[:MAX_OUTPUT], kept.text()))

    async def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._note_change()

    async def set_pace(self, pace: float) -> None:
        self.pace = pace

    async def wait_for_limit(self, seconds: float | None) -> Outcome:
        """Wait until the episode reaches a limit. If this is cancelled, the next wait goes on with the same clock."""
        clock = self._clock = self._clock or Clock(self, seconds)
        while not self._end:
            changed = self._changed = asyncio.get_running_loop().create_future()
            if self._in_flight or self._passed_on or self._paused or seconds is None:
                await changed
            elif not await clock.wait([changed]):
                return "timeout"
        if isinstance(self._end, Fault):
            raise self._end
        return self._end

    async def transcript(self) -> dict[str, Any]:
        step, last_step = self.rules.progress
        if not self.calls:
            return {"step": step, "last_step": last_step}
        last = self.calls[-1]
        decode = self.responder.decode
        text = decode and decode(last.reply.ids, skip_special_tokens=True)
        glued = decode is not None and _has_special_marks(last, decode)
        return {
            "step": step,
            "last_step": last_step,
            "messages": last.messages,
            "cut": last.cut,
            "calls": len(self.calls),
            "reply_ids": last.reply.ids.tolist(),
            "reply_text": last.messages[-1]["content"] if glued else text,
            "is_parsed": glued or self.responder.has_response_template,
            "prompt_tokens": sum(len(call.prompt) for call in self.calls),
            "reply_tokens": sum(len(call.reply.ids) for call in self.calls),
        }

    async def close(self) -> None:
        self.cancel_calls()

    def cancel_calls(self) -> None:
        if self._in_flight:  # The agent may have ended before its hang-up was noticed.
            self._note_wait()
        self._finish("done")
        for task in [*self._in_flight.values(), *self._passed_on]:
            task.cancel()

    def _without_secrets(self, request: Request) -> Request:
        """The model never sees a secret. What the request repeats of the last call has been searched already."""
        seen = self.calls[-1].messages if self.calls else ()
        seen_tools = self.calls[-1].tools if self.calls else ()
        pairs = zip(request.messages, chain(seen, repeat(None)), strict=False)
        messages = [message if message == earlier else masked(message) for message, earlier in pairs]
        tools = request.tools if request.tools == seen_tools else masked(request.tools)
        return replace(request, messages=messages, tools=tools)

    def _note_unanswered(self, request: Request) -> None:
        if not self._end:
            self.unanswered = list(takewhile(lambda said: said["role"] != "assistant", request.messages[::-1]))[::-1]

    def _note_wait(self) -> None:
        self.was_called = True
        if (seconds := time.monotonic() - self._waiting_since) >= _PATIENCE and not self._end:
            cause = f"the agent stopped waiting for the engine after {seconds:.0f} s; give its client a longer time-out"
            self.refusal = Refused(cause, TOO_LATE)

    def _note_hang_up(self) -> None:
        """A call that the agent hangs up on is not counted, and has stopped the clock, so it needs its own limit."""
        self._note_wait()
        self._hang_ups += 1
        if self.rules.max_calls and self._hang_ups > self.rules.max_calls and not self._end:
            if not too_late(self):
                cause = f"the agent's client hung up on {self._hang_ups} requests; give it a longer time-out"
                self.refusal = Refused(cause, HUNG_UP)
            self._finish("agent_error")

    def _note_change(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def _finish(self, end: Outcome | Fault) -> None:
        self._end = self._end or end
        self._note_change()

    def _record(self, call: Call) -> None:
        """Each request repeats the history, so hold what it repeats once."""
        if self.calls:
            last = self.calls[-1]
            messages: list[Message] = [a if a == b else b for a, b in zip(last.messages, call.messages, strict=False)]
            tools = last.tools if last.tools == call.tools else call.tools
            call = replace(call, messages=[*messages, *call.messages[len(messages) :]], tools=tools)
        self.calls.append(replace(call, prompt=self._prompts.hold(call.prompt)))
        self.refusal = None
        self._refusals = 0
        self.unanswered = ()


def _with_reply(call: Call, reply: Message) -> Call:
    return replace(call, messages=[*call.messages[:-1], reply])


def _without_secret_reply(call: Call) -> Call:
    """Sampled tokens cannot be edited, so those of a reply that spells out a secret are neither stored nor trained."""
    if (reply := masked(call.messages[-1])) == call.messages[-1]:
        return call
    return replace(_with_reply(call, reply), reply=Unsampled.of(call.reply.ids[:0]))


def _with_first_call(response: Response) -> Response:
    """Drop a reply's other calls, as vLLM does. The record keeps what the model wrote."""
    message = response.message
    if "tool_calls" not in message:
        return response
    return replace(response, call=_with_reply(response.call, {**message, "tool_calls": message["tool_calls"][:1]}))


class Renaming:
    """Shows the model other names for an agent's tools than the agent gave them.

    Names are swapped and never merged. So an old name stops working, and history comes back as it was sampled.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self._to_model = dict(names)
        for old in names.keys() - names.values():
            last = old
            while last in names:
                last = names[last]
            self._to_model[last] = old
        self._to_agent = {new: old for old, new in self._to_model.items()}

    def for_model(self, request: Request) -> Request:
        if not self._to_model:
            return request
        messages = [_renamed_message(message, self._to_model) for message in request.messages]
        tools = [_renamed_function(tool, self._to_model) for tool in request.tools]
        deferred = [_renamed_function(tool, self._to_model) for tool in request.deferred_tools]
        return replace(request, messages=messages, tools=tools, deferred_tools=deferred)

    def for_agent(self, response: Response) -> Response:
        if not self._to_agent:
            return response
        return replace(response, call=_with_reply(response.call, _renamed_message(response.message, self._to_agent)))


def _renamed_message(message: Message, names: Mapping[str, str]) -> Message:
    if "tool_calls" in message:
        return {**message, "tool_calls": [_renamed_function(call, names) for call in message["tool_calls"]]}
    return _renamed(message, names) if message["role"] == "tool" and "name" in message else message


def _renamed_function(holder: Mapping[str, Any], names: Mapping[str, str]) -> Mapping[str, Any]:
    return {**holder, "function": _renamed(holder["function"], names)}


def _renamed(thing: Mapping[str, Any], names: Mapping[str, str]) -> Mapping[str, Any]:
    return {**thing, "name": names.get(thing["name"], thing["name"])}


def _has_special_marks(call: Call, decode: Callable[..., str]) -> bool:
    """Whether special tokens mark off the reply's parts, so that skipping them would glue a thought to the answer."""
    plain = decode(call.reply.ids[:-1], skip_special_tokens=True)
    if plain == decode(call.reply.ids[:-1]):
        return False
    # A special token that marks nothing is still in the message.
    said = (call.messages[-1].get(key) or "" for key in ("content", "reasoning_content"))
    whole = decode(call.reply.ids, skip_special_tokens=True)
    return all(line in whole for text in said for line in text.splitlines())
