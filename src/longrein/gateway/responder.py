"""The Responders that know the model's tokens."""

import asyncio
import logging
from abc import ABC
from dataclasses import replace

import numpy as np

from longrein.core.chat import RESPONSE_TEMPLATE_KEYS, Request, Responder, Response, Rules
from longrein.core.engine import Engine, Sample, Sampling, Unsampled
from longrein.core.episode import Call, Message
from longrein.core.errors import Fault
from longrein.core.session import Refused, derive_seed
from longrein.core.tokens import Tokens
from longrein.gateway.template import ChatTemplate, Overlong

log = logging.getLogger(__name__)

_MANY_UNPARSED, _LARGE_SHARE = 5, 0.1
"""The log warns once so many tool calls have not parsed, if they are this share of all the replies with a call."""
_EXAMPLE_CHARACTERS = 500


class _Rendering(Responder, ABC):
    context: int

    def __init__(self, template: ChatTemplate, context: int) -> None:
        self._template = template
        self.context = context
        self.native_tools = template.native_tools
        self.sees_images = template.sees_images
        self.decode = template.decode
        self.has_response_template = any(getattr(template.tokenizer, key, None) for key in RESPONSE_TEMPLATE_KEYS)

    async def check_images(self, request: Request) -> None:
        if self.sees_images and request.images:
            await asyncio.to_thread(self._template.check_images, request, self.context)

    def count_tokens(self, request: Request) -> int:
        try:
            return len(self._template.render(request, self.context))
        except Overlong as overlong:
            return overlong.tokens

    def _room(self, prompt: Tokens, needed: int = 1) -> int:
        if len(prompt) + needed > self.context:
            raise Overlong(len(prompt), self.context)
        return self.context - len(prompt)


class SamplingResponder(_Rendering):
    """Answers with the policy: it renders the chat template, samples from an Engine, and parses the reply."""

    def __init__(self, template: ChatTemplate, engine: Engine, context: int) -> None:
        super().__init__(template, context)
        self._engine = engine
        self._parsed = 0
        self._unparsed = 0
        self._warned = False

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        await self.check_images(request)
        prompt, images = await self._template.prompt_off_the_loop(request, self.context)
        room = self._room(prompt)
        budget = min(room, rules.max_reply_tokens, request.max_tokens or room)
        stops = self._template.stop_ids, request.stop
        sampling = Sampling(budget, rules.temperature, rules.top_p, seed, *stops, episode=rules.seed, images=images)
        sample, stop = await self._sample(request, prompt, sampling)
        message, cut = self._template.parse(request, prompt, sample.ids)
        call = Call(prompt, sample, rules.temperature, [*request.messages, message], request.tools, images=images)
        self._parsed += "tool_calls" in message
        if unparsed := self._template.has_unparsed_call(request, message):
            self._count_unparsed(message, cut)
        return Response(call, cut, len(prompt), len(sample.ids), stop, unparsed)

    async def _sample(self, request: Request, prompt: Tokens, sampling: Sampling) -> tuple[Sample, str | None]:
        """Sample a reply, and give the stop text that ended it. An engine halts at each, so it may have to go on."""
        sample = await self._engine.generate(prompt, sampling)
        checked = 0
        while not (stop := self._template.find_stop(request, prompt, sample.ids, checked)):
            checked = len(sample.ids)
            if not request.stop or checked >= sampling.max_tokens or int(sample.ids[-1]) in sampling.stop_ids:
                return sample, None
            rest = replace(sampling, max_tokens=sampling.max_tokens - checked, seed=derive_seed(sampling.seed, checked))
            more = await self._engine.generate(np.concatenate([prompt, sample.ids]), rest)
            sample = Sample(
                np.concatenate([sample.ids, more.ids]),
                np.concatenate([sample.logprobs, more.logprobs]),
                np.concatenate([sample.versions, more.versions]),
            )
        return sample, stop[1]

    def _count_unparsed(self, message: Message, cut: bool) -> None:
        self._unparsed += 1
        tried = self._parsed + self._unparsed
        if self._warned or self._unparsed < max(_MANY_UNPARSED, _LARGE_SHARE * tried):
            return
        self._warned = True
        log.warning(
            "%d of the model's %d replies with a tool call did not parse as %s, so the agent got them as text. %s: %r",
            self._unparsed,
            tried,
            self._template.tool_format,
            "The last one ran out of tokens (see rollout.max_reply_tokens)"
            if cut
            else "If the model has another format, set rollout.tool_format. The last one ends",
            message["content"][-_EXAMPLE_CHARACTERS:],
        )


class DemonstrationResponder(_Rendering):
    """A teacher's replies, recorded as the tokens with which the model would have given them."""

    def __init__(self, template: ChatTemplate, teacher: Responder, context: int) -> None:
        super().__init__(template, context)
        self._teacher = teacher
        self.needs_reference = teacher.needs_reference

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        await self.check_images(request)
        prompt, images = await self._template.prompt_off_the_loop(request, self.context)
        self._room(prompt)
        if images and not self._teacher.sees_images:
            raise Fault("learner.warm_start.engine: a prompt has an image, so take openai, with `vision: true`")
        response = await self._teacher.respond(request, rules, seed)
        try:
            _, reply = self._template.write_whole(request, response.message)
        except Refused:  # A live teacher cannot be told what the model's format lacks, such as a place for thoughts.
            reply = self._template.write(request, response.message)
        reply = reply[: -1 if response.cut else None]
        self._room(prompt, len(reply))
        call = replace(response.call, prompt=prompt, reply=Unsampled.of(reply), images=images)
        return Response(call, response.cut, len(prompt), len(reply))
