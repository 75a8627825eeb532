"""A user's program, written against the release c8c52f1. It must run unchanged:  python c8c52f1.py MODEL"""

import json
import sys
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import ClassVar

import aiohttp
import numpy as np
from longrein.core.line import Refused, Rules
from longrein.core.speaker import Speaker
from pydantic import PrivateAttr

import longrein
from longrein.core.agent import Agent
from longrein.core.chat import Request, Responder, Response, Teacher
from longrein.core.engine import EngineConfig, Sample
from longrein.core.tokens import as_tokens
from longrein.core.world import Action, Environment, Grade, Task, World

NAMES = """
core.world Split Verdict REPLY Task Broken Tool Action Grade Preamble World fill TaskT Environment
core.tools Arguments ArgumentsT tool checked_tool
core.errors InputError JobError Fault
core.agent Endpoint Conversation AgentError ToolName Choices Prompt Agent pick_tools
core.sandbox Network HOST MAX_OUTPUT Dockerfile Compose Blueprint Completed Process Sandbox SandboxLost Runtime Size
    Variable Variables assigned Passed SandboxConfig
core.engine Device Precision Model Sampling Sample Unsampled Weights Engine EngineConfig
core.settings Settings Written locate located_in as_list LocalPath PathOrName Seconds
core.output Output
core.tokens Tokens Indices Logprobs RECENT as_tokens common_prefix Prefixes
core.speaker Speaker Connect
core.chat Tool MAX_DEPTH MAX_VALUES Request Response Responder Teacher is_too_complex as_arguments tool_call
    with_json_arguments
core.line Rules Line Switchboard Refused CONTEXT_FULL derive_seed
cli main
"""


class Chat(World):
    opening = "Say hello."

    def __init__(self, user):
        self.user, self.said = user, []

    async def respond(self, text):
        self.said.append(text)
        if self.user and len(self.said) == 1:
            try:
                answer = await self.user.respond(Request([{"role": "user", "content": "hi"}]), Rules(0, 1.0, 3), 0)
            except Refused:
                return None
            return answer.message["content"] or "again"
        return None

    async def reference(self):
        return [Action.reply("hello")]

    async def grade(self):
        return Grade(float("hello" in self.said), "hello" in self.said)


class Chats(Environment):
    user: Speaker | None = None
    needs_sandbox: ClassVar[bool] = False
    _user: Responder | None = PrivateAttr(None)

    def load(self, split):
        return [Task(split)]

    @asynccontextmanager
    async def ready(self, connect):
        if not self.user:
            yield self
            return
        async with connect(self.user, "env.user") as self._user:
            yield self

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Chat(self._user)


class Asker(Agent):
    needs_sandbox: ClassVar[bool] = False

    @asynccontextmanager
    async def open(self, world, endpoint):
        async def answer(message):
            body = {"messages": [{"role": "user", "content": message}]}
            async with aiohttp.request("POST", f"{endpoint.base_url}/chat/completions", json=body) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        yield answer


class Greeting(Responder):
    async def respond(self, request, rules, seed):
        return Response.without_tokens(request, {"role": "assistant", "content": "hello"})


class Greeter(Teacher):
    @asynccontextmanager
    async def open(self):
        yield Greeting()


class Constant(EngineConfig):
    timeout: int = 1

    @asynccontextmanager
    async def open(self, model):
        yield self

    async def generate(self, prompt, sampling):
        return Sample(as_tokens([5]), np.array([-1], np.float32), np.array([0], np.int32))

    async def update(self, weights):
        pass


if __name__ == "__main__":
    for module, *names in map(str.split, NAMES.replace("\n ", " ").strip().splitlines()):
        assert all(hasattr(import_module(f"longrein.{module}"), name) for name in names), module
    config = {"model": sys.argv[1], "env": {"kind": f"{__file__}:Chats"}, "agent": {"kind": f"{__file__}:Asker"}}
    Path("job.yaml").write_text(json.dumps(config | {"rollout": {"tasks_per_step": 1, "group_size": 1}}))
    scores = longrein.evaluate("job.yaml", [f"engine.kind={__file__}:Greeter", "env.user.kind=embedded"])
    for steps in (1, 2):
        changes = [f"engine.kind={__file__}:Constant", f"engine.timeout={steps}", f"learner.steps={steps}"]
        trained = longrein.train("job.yaml", changes)
    status = longrein.check("job.yaml")["tasks"][0]["status"]
    sys.stdout.write(json.dumps([scores["mean_reward"], trained["steps"], status]))
