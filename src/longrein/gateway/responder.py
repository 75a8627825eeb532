"""The main Responder: render, sample from an Engine, parse."""

from longrein.core.engine import Engine, Sampling
from longrein.core.episode import Call
from longrein.core.line import CONTEXT_FULL, Refused, Rules
from longrein.gateway.chat import Request, Response
from longrein.gateway.template import ChatTemplate


class SamplingResponder:
    def __init__(self, template: ChatTemplate, engine: Engine, context: int) -> None:
        self._template, self._engine, self._context = template, engine, context
        self.native_tools = template.native_tools

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        prompt = self._template.render(request)
        room = self._context - len(prompt)
        if room < 1:
            # Harnesses know an overflow by the words that OpenAI's API starts it with.
            cause = f"This model's maximum context length is {self._context} tokens. The prompt has {len(prompt)}."
            raise Refused(cause, CONTEXT_FULL)
        budget = min(room, rules.max_reply_tokens, request.max_tokens or room)
        sampling = Sampling(budget, rules.temperature, rules.top_p, seed, self._template.stop_ids, request.stop)
        sample = await self._engine.generate(prompt, sampling)
        message, cut = self._template.parse(request, prompt, sample.ids)
        return Response(Call(prompt, sample, rules.temperature, [*request.messages, message], request.tools), cut)
