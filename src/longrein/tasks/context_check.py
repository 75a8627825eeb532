"""The context check: a job stops at its start if a system prompt and its tools could never fit the model."""

from collections.abc import Sequence

from longrein.config.schema import Config
from longrein.core.chat import Request, Responder
from longrein.core.errors import InputError
from longrein.rollout.task_ref import TaskRef


def check_context(config: Config, tasks: Sequence[TaskRef], responder: Responder) -> None:
    parts = config.parts()
    preambles = ((ref.part, parts[ref.part].env.preamble(ref.task)) for ref in tasks)
    for (name, _), preamble in {(name, found.name): found for name, found in preambles if found}.items():
        chosen = parts[name].agent.tools
        tools = [tool for tool in preamble.tools if not chosen or tool["function"]["name"] in chosen]
        messages = [{"role": "system", "content": preamble.instructions}, {"role": "user", "content": "Hi."}]
        if responder.context and (tokens := responder.count_tokens(Request(messages, tools))) >= responder.context:
            raise InputError(
                f"env: the rules and tools of {preamble.name} take {tokens} tokens, and the context holds "
                f"{responder.context}. Leave those tasks out, raise rollout.max_context, or take another model."
            )
