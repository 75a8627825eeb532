"""Playing a task folder in a real sandbox."""

from contextlib import asynccontextmanager, suppress

from longrein.core.sandbox import SandboxLost
from longrein.envs.terminal import Terminal
from longrein.sandboxes.bubblewrap import Bubblewrap
from longrein.sandboxes.defaults import with_mounts


@asynccontextmanager
async def playing(folder, sandbox=None, mounts=None, **settings):
    env = Terminal(val=folder, **settings)
    (task,) = env.load("val")
    async with Bubblewrap(**sandbox or {}).open() as runtime:
        await env.prepare(task, runtime)
        async with env.open(task, with_mounts(runtime, mounts or {})) as world:
            yield world


async def use(world, name, seconds=20, /, **arguments):
    return await next(tool for tool in world.tools if tool.name == name).call(arguments, seconds)


async def grade_after(command, folder, **settings):
    async with playing(folder, **settings) as world:
        with suppress(SandboxLost):
            await use(world, "bash", command=command)
        return await world.grade()
