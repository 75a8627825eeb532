"""CAMEL's ChatAgent. The part that imports CAMEL is `python/worker/camel_agent.py`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import ClassVar

from longrein.agents.camel.terminal import terminal_tools
from longrein.agents.python import InWorker
from longrein.agents.reprompting import Reprompting
from longrein.core.agent import Conversation, Endpoint, pick_tools
from longrein.core.world import Action, Tool, World


class Camel(Reprompting, InWorker):
    kind: str = "camel"
    pip_packages: ClassVar[str] = "camel-ai==0.2.90 'mcp<2'"

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        async with super().open(world, endpoint) as answer:
            yield self.reprompting(answer)

    def _function(self) -> str:
        return "longrein_worker.camel_agent:run"

    def _tools(self, world: World) -> Sequence[Tool]:
        toolkit = terminal_tools(world.sandbox) if world.sandbox else ()
        return pick_tools([*toolkit, *(tool for tool in world.tools if not tool.is_shell)], self.tools)

    def translate(self, action: Action) -> Action:
        match action.tool, action.arguments:
            case "bash", {"command": command}:
                limit = round(self.command_timeout) or 1
                return Action("shell_exec", {"id": "run", "command": command, "block": True, "timeout": limit})
            case "start", {"name": name, "command": command}:
                return Action("shell_exec", {"id": name, "command": command, "block": False})
            case "type", {"name": name, "text": text}:
                return Action("shell_write_to_process", {"id": name, "command": text.removesuffix("\n")})
            case "view", {"name": name}:
                return Action("shell_view", {"id": name})
        return action
