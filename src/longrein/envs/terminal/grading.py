"""Running a step's tests on the sandbox as the agent has left it, or in a container of their own."""

import json
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from longrein.core.output import Output
from longrein.core.sandbox import Runtime, Sandbox, SandboxLost
from longrein.core.task import Verdict
from longrein.core.world import Grade
from longrein.envs.pytest_report import Recorder
from longrein.envs.terminal.artifacts import copy_artifacts
from longrein.envs.terminal.hardening import Tampered, Watch, contradiction, inherited_variables, tests_side
from longrein.envs.terminal.results import PARSERS, Statuses, from_report, parse_reward, share_passed
from longrein.envs.terminal.start_up import begin_agent, start_container
from longrein.envs.terminal.task import START_UP, TESTS, VERIFIER, Solution, Step, TerminalTask
from longrein.sandboxes.shell import Shell

Reward = Literal["task", "share", "all_or_nothing"]

_REWARD_FILES = ("reward.json", "reward.txt")
# pytest looks for its configuration in every folder above the tests, and through that it loads any code.
_HOOKS = [f"/{dot}pytest.{kind}" for dot in ("", ".") for kind in ("ini", "toml")]
_HOOKS += ["/conftest.py", "/pyproject.toml", "/setup.cfg", "/setup.py", "/tox.ini"]
_MAX_OUTPUT = 8_000_000
_MAX_LOG = 100_000


@dataclass(frozen=True)
class Scoring:
    reward: Reward
    pass_bonus: float
    timeout: float | None
    """In place of the task's own limit for its tests."""
    reward_key: str | None = None
    hardened: bool = True


@dataclass
class Grader:
    """Grades one step, once."""

    task: TerminalTask
    step: Step
    scoring: Scoring
    runtime: Runtime
    sandbox: Sandbox
    shell: Shell
    lets_go_on: bool = False
    """Whether the step has reached its `min_rewards`."""
    _testing: bool = False
    _log: str = ""

    async def grade(self) -> Grade:
        """A sandbox that the agent has wrecked scores 0. A runtime that fails raises Fault, and the episode is void."""
        tests = self.step.tests
        async with AsyncExitStack() as stack:
            try:
                for command in tests.collect:
                    await self.sandbox.run(["bash", "-c", command.text], user=command.user, timeout=command.timeout)
                if tests.container:
                    agents, start = self.sandbox, start_container(tests.container, self.runtime, tests.healthcheck)
                    self.sandbox = await stack.enter_async_context(start)
                    await begin_agent(self.sandbox)
                    await copy_artifacts(tests.artifacts, agents, self.sandbox)
                return await self._test(stack)
            except Tampered as finding:
                return self._zero("tampered", str(finding))
            except SandboxLost as error:
                return self._zero("test_out_of_memory" if self._out_of_memory else "no_result", str(error))

    async def _test(self, stack: AsyncExitStack) -> Grade:
        tests, hardened, sandbox = self.step.tests, self.scoring.hardened, self.sandbox
        texts, env, watch = tests.script.texts(), dict(tests.script.env), None
        if hardened:
            env = await inherited_variables(tests, sandbox, self.shell, interactive=self.task.interactive) | env
            watch = Watch(sandbox, partial(self._fresh, stack, []), texts, self._task_text(), env)
            await watch.look()
        if sandbox.workdir != "/":  # Where the agent works in `/`, a hook may be what the task asks for.
            await sandbox.clear(_HOOKS)
        bundled = tests.bundled and await sandbox.get(tests.script.path, max_bytes=_MAX_OUTPUT) is not None
        async with tests_side(sandbox, [VERIFIER] if bundled else [TESTS, VERIFIER], isolated=hardened) as side:
            self._testing = True
            if not bundled:
                await tests.script.put(side)
            grade = await self._run(side, texts, env)
        if watch and (grade.reward > 0 or self.task.later_steps):
            await watch.look(after_tests=True)
        return grade

    async def _run(self, sandbox: Sandbox, texts: Mapping[str, str], env: Mapping[str, str]) -> Grade:
        tests, script, hardened = self.step.tests, self.step.tests.script, self.scoring.hardened
        timeout, argv = self.scoring.timeout or tests.timeout, [*script.interpreter, script.path]
        reads_pytest = hardened and tests.parser in (None, "pytest")
        if recorder := Recorder.for_tests("\n".join(texts.values()), VERIFIER) if reads_pytest else None:
            argv = recorder.wrap(argv)
        if "PWD" in env:
            argv = ["sh", "-c", 'cd "$0" 2>/dev/null; exec "$@"', env["PWD"], *argv]
        if self.task.interactive and not hardened:
            argv = ["bash", "-c", f'{START_UP}; exec "$@"', "bash", *argv]
        if tests.same_shell and not hardened:
            done = await self.shell.run(script.command_line(), timeout=timeout, max_output=_MAX_OUTPUT)
        else:
            user = self.task.user if tests.same_shell else tests.user
            done = await sandbox.run(argv, env=env, user=user, timeout=timeout, max_output=_MAX_OUTPUT)
        (shortened := Output(_MAX_LOG)).add(done.output.encode())
        self._log = shortened.text()
        if done.status is None:
            return self._zero("test_timeout", f"The tests were stopped after {timeout:g} seconds.")

        cases = await recorder.read(sandbox, done.output) if recorder else None
        if cases == []:
            return self._no_result("pytest ended before it had run its tests.")
        printed = PARSERS[tests.parser or "pytest"]
        statuses = from_report(cases, done.output, texts) if cases else printed(done.output)
        if hardened and statuses and {*statuses.values()} <= {"skipped", "xfail"}:
            return replace(self._zero("graded", "Every test was skipped, or expected to fail."), tests=statuses)
        if tests.parser:
            own = float(share_passed(statuses) == 1) if statuses else None
            return self._score(own, statuses, f"The output holds no result that the {tests.parser} parser reads.")
        own, missing = await self._read_reward(sandbox, texts)
        if recorder and own and (doubt := contradiction(own, cases, done.output, texts)):
            own, self._log = 0.0, self._zero("graded", doubt).log
        return self._score(own, statuses, missing)

    def _score(self, own: float | None, tests: Statuses, missing: str) -> Grade:
        passed = own is not None and own >= 1
        if own is None or (not passed and self._out_of_memory):
            return self._no_result(missing)
        # A script that writes 0 though all its pytest tests pass has checked something else as well.
        share = share_passed(tests) if tests and not passed and share_passed(tests) < 1 else own
        reward = {"task": own, "share": share, "all_or_nothing": float(passed)}[self.scoring.reward]
        return Grade(reward, passed, tests=tests, log=self._log)

    async def _read_reward(self, sandbox: Sandbox, texts: Mapping[str, str]) -> tuple[float | None, str]:
        """The code under test could write the file that the tests do not."""
        named = [name for name in _REWARD_FILES if self.scoring.hardened and any(name in t for t in texts.values())]
        paths = [f"{VERIFIER}/{name}" for name in named or _REWARD_FILES]
        missing = f"The tests wrote no number to {' or '.join(paths)}."
        for path in paths:
            if (data := await sandbox.get(path, max_bytes=_MAX_LOG)) is not None:
                own = parse_reward(data, self.scoring.reward_key)
                self.lets_go_on = _reaches(self.step.min_rewards, own, data)
                return own, missing
        return None, missing

    async def _fresh(self, stack: AsyncExitStack, started: list[Sandbox]) -> Sandbox:
        if not started:
            container = self.step.tests.container or self.task.container
            started.append(await stack.enter_async_context(start_container(container, self.runtime)))
        return started[0]

    def _task_text(self) -> str:
        texts = [step.instruction for step in self.task.steps]
        for solution in (step.solution for step in self.task.steps):
            if isinstance(solution, Solution):
                texts += solution.script.texts().values()
            else:
                texts += [keys.text for keys in solution or ()]
        return re.sub(r"#! ?/\S+", "", "\n".join(texts))

    @property
    def _out_of_memory(self) -> bool:
        return self._testing and self.sandbox.out_of_memory

    def _no_result(self, cause: str) -> Grade:
        return self._zero("test_out_of_memory", "") if self._out_of_memory else self._zero("no_result", cause)

    def _zero(self, verdict: Verdict, cause: str) -> Grade:
        self.lets_go_on = verdict == "graded" and not self.step.min_rewards
        return Grade(0.0, False, verdict, log="\n".join(filter(None, [self._log, cause])))


def _reaches(thresholds: Mapping[str, float], own: float | None, reward_file: bytes) -> bool:
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        rewards: Any = json.loads(reward_file) if thresholds.keys() - {"reward"} else {}
        return all({**rewards, "reward": own}[key] >= low for key, low in thresholds.items())
    return False
