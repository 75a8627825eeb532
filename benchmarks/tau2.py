"""What a tau2 episode costs without its models, beside tau2's own environment and evaluators.

python -m benchmarks.tau2
"""

import asyncio
import gc
import time

from longrein.envs.tau2 import Tau2
from longrein.envs.tau2.domains import domain_named

# isort: split
from tau2.data_model.message import AssistantMessage, ToolCall, UserMessage
from tau2.evaluator.evaluator_action import ActionEvaluator
from tau2.evaluator.evaluator_communicate import CommunicateEvaluator
from tau2.evaluator.evaluator_env import EnvironmentEvaluator


async def ours(env, task):
    async with env.open(task, None) as world:
        tools = {tool.name: tool for tool in world.tools}
        for action in await world.reference():
            if action.tool in tools:
                await tools[action.tool].call(action.arguments, 60)
            else:
                await world.respond(action.arguments["text"])
        assert (await world.grade()).passed, task.id


async def theirs(env, task):
    """What tau2's orchestrator and `evaluate_simulation` do around the models' calls."""
    build, initial, messages = domain_named(task.domain).build, task.spec.initial_state, []
    environment = build()
    environment.set_state(initial and initial.initialization_data, initial and initial.initialization_actions, [])
    for action in task.actions:
        call = ToolCall(id=action.action_id, name=action.name, arguments=action.arguments, requestor=action.requestor)
        message = AssistantMessage if action.requestor == "assistant" else UserMessage
        messages += [message(role=action.requestor, tool_calls=[call]), environment.get_response(call)]
    assert EnvironmentEvaluator.calculate_reward(build, task.spec, messages).reward == 1, task.id
    ActionEvaluator.calculate_reward(task.spec, messages)
    CommunicateEvaluator.calculate_reward(task.spec, messages)


async def cpu_milliseconds(episode, env, tasks):
    await episode(env, tasks[0])
    began = time.process_time()
    for task in tasks:
        await episode(env, task)
    return 1000 * (time.process_time() - began) / len(tasks)


async def longest_stall(env, tasks):
    """Of the event loop, which the gateway answers on, while 64 episodes run at once."""
    gc.collect()
    episodes, longest = asyncio.gather(*(ours(env, tasks[number % len(tasks)]) for number in range(64))), 0
    while not episodes.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - began)
    await episodes
    return 1000 * longest


async def main():
    for domain in ("airline", "retail", "telecom"):
        env = Tau2(domain=domain, val="test")
        tasks = env.load("val")
        own, other = [await cpu_milliseconds(episode, env, tasks) for episode in (ours, theirs)]
        stall = await longest_stall(env, tasks)
        print(f"{domain:8} {own:6.1f} ms, tau2 {other:6.1f} ms, ratio {own / other:.3f}; longest stall {stall:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
