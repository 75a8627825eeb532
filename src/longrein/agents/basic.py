"""A plain tool loop: ask the model, do what it says, show it the result."""

import json
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Literal

import aiohttp

from longrein.agents.reprompting import Reprompting
from longrein.core.agent import Agent, AgentError, Conversation, Endpoint, ModelReply, pick_tools
from longrein.core.errors import Fault
from longrein.core.images import for_chat_completions, with_image_urls
from longrein.core.world import World

_SHELL = "bash"
_FENCE = re.compile(r"```(?:bash|sh|shell)?[ \t]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_NATIVE_SYSTEM = "Do the user's task with the tools that you have. When it is done, answer without calling a tool."
_FENCED_SYSTEM = (
    "Do the user's task in a Linux shell. To run a command, write it in a ```bash code block, one block in a reply. "
    "You will be shown its output. When the task is done, answer without a code block."
)


class Basic(Reprompting, Agent):
    kind: str = "basic"
    tool_style: Literal["auto", "native", "fenced"] = "auto"
    """Whether the model acts by tool calls or by a `bash` code block. `auto` uses tool calls if its template can."""

    needs_sandbox: ClassVar[bool] = False
    takes_earlier_messages: ClassVar[bool] = True
    takes_images: ClassVar[bool] = True

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
            loop = _Loop(self, world, endpoint, session)
            yield self.reprompting(loop.answer, fenced=loop.fenced)


class _Loop:
    def __init__(self, agent: Basic, world: World, endpoint: Endpoint, session: aiohttp.ClientSession) -> None:
        self._endpoint = endpoint
        self._session = session
        self._timeout = agent.command_timeout
        self._tools = {tool.name: tool for tool in pick_tools(world.tools, agent.tools)}
        wants_fences = agent.tool_style == "fenced" or (agent.tool_style == "auto" and not endpoint.native_tools)
        self.fenced = wants_fences and _SHELL in self._tools
        own = _FENCED_SYSTEM if self.fenced else _NATIVE_SYSTEM if self._tools or world.earlier_messages is None else ""
        system = agent.system_prompt(world, own)
        self._messages: list[Mapping[str, Any]] = [{"role": "system", "content": system}] if system else []
        self._messages += map(with_image_urls, world.earlier_messages or ())

    async def answer(self, text: str) -> str:
        self._messages.append({"role": "user", "content": for_chat_completions(text)})
        while True:
            reply = await self._ask()
            results = await (self._run_block(reply) if self.fenced else self._run_calls(reply))
            self._messages += [reply, *results]
            if not results:
                return ModelReply(reply["content"] or "")

    async def _ask(self) -> Mapping[str, Any]:
        request: dict[str, Any] = {"model": self._endpoint.model, "messages": self._messages}
        if self._tools and not self.fenced:
            request["tools"] = [tool.schema for tool in self._tools.values()]
        try:
            async with self._session.post(f"{self._endpoint.base_url}/chat/completions", json=request) as response:
                body = await response.json()
        except aiohttp.ClientError as error:
            raise Fault(f"the agent could not reach the gateway: {type(error).__name__}") from error
        if "error" in body:
            raise AgentError(body["error"]["message"])
        return dict(body["choices"][0]["message"])

    async def _run_block(self, reply: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        block = _FENCE.search(reply["content"] or "")
        if not block:
            return []
        output = await self._tools[_SHELL].call({"command": block[1]}, self._timeout)
        return [{"role": "user", "content": for_chat_completions(output) or "(no output)"}]

    async def _run_calls(self, reply: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        results: list[Mapping[str, Any]] = []
        for call in reply.get("tool_calls") or ():
            name = call["function"]["name"]
            if name in self._tools:
                output = await self._tools[name].call(json.loads(call["function"]["arguments"]), self._timeout)
            else:
                output = f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}."
            results.append({"role": "tool", "tool_call_id": call["id"], "content": for_chat_completions(output)})
        return results
