"""Refusing at the start what could never fit the model's context."""

from collections.abc import Sequence

from longrein.config.schema import Config
from longrein.core.chat import Request, Responder
from longrein.core.errors import InputError
from longrein.core.world import Task
from longrein.tasks.order import TaskRef


def check_context(config: Config, tasks: Sequence[Task], responder: Responder) -> None:
    for name, part in config.parts().items():
        own = [task.task for task in tasks if isinstance(task, TaskRef) and task.part == name]
        _refuse_overlong(part, own if config.mix else tasks, responder)


def _refuse_overlong(config: Config, tasks: Sequence[Task], responder: Responder) -> None:
    chosen = config.agent.tools
    for preamble in {found.name: found for found in map(config.env.preamble, tasks) if found}.values():
        tools = [tool for tool in preamble.tools if not chosen or tool["function"]["name"] in chosen]
        messages = [{"role": "system", "content": preamble.instructions}, {"role": "user", "content": "Hi."}]
        if responder.context and (tokens := responder.count_tokens(Request(messages, tools))) >= responder.context:
            raise InputError(
                f"env: the rules and tools of {preamble.name} take {tokens} tokens, and the context holds "
                f"{responder.context}. Leave those tasks out, raise rollout.max_context, or take another model."
            )
