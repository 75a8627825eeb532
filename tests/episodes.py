"""Whole episodes: a scripted model behind the real gateway, real agents and real sandboxes."""

import itertools
import json
from contextlib import asynccontextmanager, nullcontext

from longrein.agents.command import CommandAgent
from longrein.core.chat import Rules
from longrein.core.tools import tool
from longrein.core.world import Action, Environment, Grade, Task, World
from longrein.engines.reference import Reference
from longrein.envs.loading import load_selected
from longrein.gateway.config import GatewayConfig
from longrein.gateway.server import Gateway
from longrein.rollout.config import RolloutConfig
from longrein.rollout.grading import GroupGraders
from longrein.rollout.mix import Part, load_mix
from longrein.rollout.play import play
from longrein.rollout.playback import Playback
from longrein.rollout.runner import LocalRunner, ReadyPart
from longrein.rollout.scheduler import Round, Scheduler
from longrein.sandboxes.bubblewrap import Bubblewrap
from longrein.system.running import Progress

# A client for the sandbox that needs only bash.
ASK = r"""
address=${OPENAI_BASE_URL#http://127.0.0.1:}; body='{"messages": [{"role": "user", "content": "'$(cat)'"}]}'
exec 3<>/dev/tcp/127.0.0.1/${address%%/*}
printf 'POST /%s/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' "${address#*/}" ${#body} "$body" >&3
answer=$(cat <&3)
"""


def fenced(command):
    return f"Now:\n```bash\n{command}\n```"


def native(name="bash", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def command(script, **settings):
    return CommandAgent(command=["bash", "-c", script], **settings)


def ending(result):
    return result.outcome, result.grade and result.grade.reward


async def play_once(gateway, env, agent, sandbox=None, seed=0):
    """Gives the Result and the gateway session."""
    async with (sandbox or Bubblewrap()).open() as runtime, agent.ready(runtime) as ready:
        with gateway.open(Rules(seed, 1.0, 500, agent.max_calls)) as session:
            task = load_selected(env, "val")[0]
            await env.prepare(task, runtime)
            return await play(env, task, runtime, ready, session), session


async def play_group(gateway, env, agent, size=1, judge=None, **settings):
    """Plays and grades a group on the first task of an environment that needs no sandbox."""
    part = Part.model_construct(name="", env=env, agent=agent)
    async with (
        GroupGraders.open([part], lambda model, place: nullcontext(judge)) as graders,
        agent.ready(None) as ready,
    ):
        runner = LocalRunner({"": ReadyPart(env, None, ready)})
        scheduler = Scheduler(RolloutConfig(**settings), gateway, runner.play, Progress(), graders=graders)
        [group] = await scheduler.play(Round("val", 0, load_mix([part], "val")[:1], size, Rules(0, 1.0, 500)))
    return group


@asynccontextmanager
async def branching(gateway, env, agent, sandbox=None):
    """Gives a function that plays a group on the first task, from the first calls of a parent if it has one."""
    part, steps = Part.model_construct(name="", env=env, agent=agent), itertools.count(1)
    async with (sandbox or Bubblewrap()).open() as runtime, agent.ready(runtime) as ready:
        runner, tasks = LocalRunner({"": ReadyPart(env, runtime, ready)}), load_mix([part], "val")[:1]
        await env.prepare(tasks[0].task, runtime)

        async def group(parent=None, calls=0, size=1, responder=None):
            async def playbacks(task):
                return [Playback.of(parent, calls, rules)] * size if parent else []

            rules, sessions = Rules(0, 1.0, 500), gateway.answered_by(responder or gateway.responder)
            scheduler = Scheduler(RolloutConfig(retries=0, concurrency=2), sessions, runner.play, Progress())
            return (await scheduler.play(Round("val", next(steps), tasks, size, rules, playbacks)))[0]

        yield group


async def play_reference(env, agent, sandbox=None):
    async with Reference().open() as backend, Gateway(backend).listening(GatewayConfig()) as gateway:
        return await play_once(gateway, env, agent, sandbox)


class Counter(World):
    """Has no sandbox, a tool of its own, standing rules, and a user who speaks twice."""

    opening, instructions = "Add 2.", "Never subtract."

    def __init__(self):
        self.total, self.heard, self.tools = 0, [], [tool(self.add)]

    def add(self, amount: int):
        """Add to the total."""
        self.total += amount
        return f"The total is {self.total}."

    async def respond(self, text):
        self.heard.append((text.strip(), self.total))
        return "Now 3 more." if len(self.heard) == 1 else None

    async def reference(self):
        return [Action("add", {"amount": 2}), Action.reply("Two."), Action("add", {"amount": 3}), Action.reply("Five.")]

    async def grade(self):
        passed = self.heard == [("Two.", 2), ("Five.", 5)]
        return Grade(float(passed), passed, log=repr(self.heard))


class Counting(Environment):
    kind: str = "counting"

    def load(self, split):
        return [Task("count")]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Counter()
