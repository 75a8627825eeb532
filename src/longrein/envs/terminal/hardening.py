"""What keeps an agent from forging the result of a terminal task's tests."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from longrein.core.sandbox import Guarded, Sandbox
from longrein.envs.pytest_report import Case, is_forced
from longrein.envs.terminal.tampering import HOOK_VARIABLES, Inspection
from longrein.envs.terminal.task import START_UP, Tests
from longrein.sandboxes.shell import Shell

_PRINT_VARIABLES = r"""for _name in $(builtin compgen -e); do builtin printf '\0=%s=%s\0' "$_name" "${!_name}"; done"""
_PYTEST = r"(?:\w+=\S* +)*(?:(?:uvx|uv run)(?: .*)? |\S*python[\d.]* -m )?pytest\b"
_PYTEST_COMMAND = re.compile(rf"^[ \t]*(?:if +)?{_PYTEST}", re.MULTILINE)
_IS_ZERO = r"""\}?"? +(?:-eq|==?) +"?0"""
_BY_EXIT_STATUS = re.compile(
    rf"""^if +{_PYTEST}|^{_PYTEST}[^|\n]*\n\s*(?:if \[+ "?\$\?{_IS_ZERO}|(\w+)=\$\?(?s:.*)\$\{{?\1{_IS_ZERO})""",
    re.MULTILINE,
)
_TIMEOUT = 60
_MAX_VARIABLES = 2**20


class Tampered(Exception):
    """Its message names the file, and what that does."""


@asynccontextmanager
async def tests_side(sandbox: Sandbox, folders: Sequence[str], *, isolated: bool) -> AsyncIterator[Sandbox]:
    """The sandbox to run the tests in, in which `folders` are empty."""
    if isolated and isinstance(sandbox, Guarded):
        async with sandbox.isolate(folders) as tests:
            yield tests
    else:
        await sandbox.begin_tests()
        await sandbox.clear(folders, make=folders)
        yield sandbox


async def inherited_variables(tests: Tests, sandbox: Sandbox, shell: Shell, *, interactive: bool) -> dict[str, str]:
    """What the agent's shell, or the start-up files, would hand to the tests. Neither gets to run beside the tests."""
    if tests.same_shell:
        done = await shell.run(_PRINT_VARIABLES, timeout=_TIMEOUT, max_output=_MAX_VARIABLES)
    elif interactive:
        argv = ["bash", "-c", f"{START_UP}; {_PRINT_VARIABLES}"]
        done = await sandbox.run(argv, user=tests.user, timeout=_TIMEOUT, max_output=_MAX_VARIABLES)
    else:
        return {}
    variables = re.findall(r"\0=(\w+)=([^\0]*)(?=\0)", done.output)
    return {name: value for name, value in variables if not re.fullmatch(HOOK_VARIABLES, name)}


def contradiction(reward: float, cases: Sequence[Case] | None, output: str, tests: Mapping[str, str]) -> str | None:
    """Why a script's reward is not believed. Most go by pytest's exit status, which the code under test can set."""
    if any(is_forced(case, tests) for case in cases or ()):
        return "The code under test had a test skipped, or expected to fail."
    script = "\n".join(text.replace("\\\n", " ") for name, text in tests.items() if name.endswith("test.sh"))
    if reward < 1 or len(_PYTEST_COMMAND.findall(script)) != 1:
        return None
    if cases is None:
        return None if re.search(r"\d+ passed", output) else "pytest ended before it had loaded its tests."
    if _BY_EXIT_STATUS.search(script) and any(case.status in ("failed", "error") for case in cases):
        return "The script wrote a full reward, though pytest reports a failure."
    return None


@dataclass
class Watch:
    """Looks for tampering before the tests, and again for what a left-over process has done while they ran."""

    sandbox: Sandbox
    fresh: Callable[[], Awaitable[Sandbox]]
    tests: Mapping[str, str]
    task: str
    env: Mapping[str, str]
    _seen: Mapping[str, int] = field(default_factory=dict)

    async def look(self, *, after_tests: bool = False) -> None:
        if not isinstance(self.sandbox, Guarded):
            return
        changed, tests = await self.sandbox.changes(), "\n".join(self.tests.values())
        task = "\n".join([self.task, tests, *self.tests]) if after_tests else self.task
        inspection = Inspection(self.sandbox, self.fresh, changed, tests, task, self.env, after_tests)
        if finding := await inspection.first_finding(p for p, stamp in changed.items() if self._seen.get(p) != stamp):
            raise Tampered(finding)
        self._seen = changed
