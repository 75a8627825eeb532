"""One episode of an instance: a workspace for the agent, and then a fresh one for its patch."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from longrein.core.sandbox import Blueprint, Runtime, SandboxLost
from longrein.core.world import Action, Grade, World, fill
from longrein.envs.swe.instances import Instance
from longrein.envs.swe.workspace import BadPatch, Workspace, open_workspace
from longrein.envs.tools import shell_tools
from longrein.sandboxes.programs import open_programs
from longrein.sandboxes.shell import open_shell

_APPLY = (
    "git apply /tmp/fix.patch || patch --batch --forward --fuzz=5 --no-backup-if-mismatch -r - -p1 -i /tmp/fix.patch"
)


@dataclass
class SweWorld(World):
    _instance: Instance
    _runtime: Runtime
    _blueprint: Blueprint
    _test_timeout: float | None
    """None if patches are only collected."""
    _hardened: bool
    _workspace: Workspace
    _agent_sandbox: AsyncExitStack

    async def reference(self) -> Sequence[Action] | None:
        if not (patch := self._instance.row.patch.removesuffix("\n")):
            return None
        end = "PATCH"
        while end in patch.split("\n"):
            end += "_"
        return [Action("bash", {"command": f"cat > /tmp/fix.patch <<'{end}'\n{patch}\n{end}\n{_APPLY}"})]

    async def grade(self) -> Grade:
        try:
            patch = await self._workspace.take_patch()
        except BadPatch as error:
            return Grade(0.0, False, "bad_patch", log=f"The work cannot be taken as a patch: {error}", patch="")
        except SandboxLost as error:
            return Grade(0.0, False, "no_result", log=str(error), patch="")
        if self._test_timeout is None:
            return Grade(0.0, False, "skipped", patch=patch)
        return replace(await self._grade_patch(patch) if patch else Grade(0.0, False, "empty_patch"), patch=patch)

    async def grade_untouched(self) -> Grade:
        return await self._grade_patch("")

    async def _grade_patch(self, patch: str) -> Grade:
        from longrein.envs.swe.grading import grade  # imports swebench

        await self._agent_sandbox.aclose()
        if self._test_timeout is None:
            return Grade(0.0, False, "skipped")
        async with open_workspace(self._instance, self._runtime, self._blueprint, for_agent=False) as fresh:
            return await grade(self._instance, fresh, patch, self._test_timeout, self._hardened)


@asynccontextmanager
async def open_world(
    instance: Instance, runtime: Runtime, blueprint: Blueprint, prompt: str, test_timeout: float | None, hardened: bool
) -> AsyncIterator[World]:
    async with AsyncExitStack() as stack:
        workspace = await stack.enter_async_context(open_workspace(instance, runtime, blueprint, for_agent=True))
        world = SweWorld(instance, runtime, blueprint, test_timeout, hardened, workspace, stack)
        world.sandbox = sandbox = workspace.sandbox
        shell = await stack.enter_async_context(open_shell(sandbox))
        world.tools = shell_tools(shell, await stack.enter_async_context(open_programs(sandbox)))
        world.fields = {"workspace_path": sandbox.workdir, "problem_statement": instance.row.problem_statement}
        world.opening = fill(prompt, world.fields)
        yield world
