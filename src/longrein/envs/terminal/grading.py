"""Running a task's tests on the sandbox as the agent has left it."""

from dataclasses import dataclass
from typing import Literal

from longrein.core.output import Output
from longrein.core.sandbox import Completed, Sandbox, SandboxLost
from longrein.core.world import Grade
from longrein.envs.terminal.results import PARSERS, parse_pytest, parse_reward, share_passed
from longrein.envs.terminal.task import START_UP, TESTS, TerminalTask
from longrein.sandboxes.shell import Shell

Reward = Literal["task", "share", "all_or_nothing"]

_VERIFIER = "/logs/verifier"
_REWARD_FILES = (f"{_VERIFIER}/reward.json", f"{_VERIFIER}/reward.txt")
# pytest looks for its configuration in every folder above the tests, and through that it loads any code.
_HOOKS = [f"/{dot}pytest.{kind}" for dot in ("", ".") for kind in ("ini", "toml")]
_HOOKS += ["/conftest.py", "/pyproject.toml", "/setup.cfg", "/setup.py", "/tox.ini"]
_MAX_OUTPUT = 8_000_000
_MAX_LOG = 100_000


@dataclass(frozen=True)
class Scoring:
    reward: Reward
    pass_bonus: float
    timeout: float
    reward_key: str | None = None


async def grade(task: TerminalTask, sandbox: Sandbox, shell: Shell, scoring: Scoring) -> Grade:
    """A sandbox that the agent has wrecked scores 0. A runtime that fails raises Fault, and the episode is void."""
    try:
        await sandbox.begin_tests()
        return await _grade(task, sandbox, shell, scoring)
    except SandboxLost as error:
        return Grade(0.0, False, "test_out_of_memory" if sandbox.out_of_memory else "no_result", log=str(error))


async def _grade(task: TerminalTask, sandbox: Sandbox, shell: Shell, scoring: Scoring) -> Grade:
    # Remove what the agent may have planted. Where it works in `/`, a hook may be what the task asks for.
    await sandbox.clear([TESTS, _VERIFIER, *(_HOOKS if sandbox.workdir != "/" else ())], make=[_VERIFIER])
    await task.tests.script.put(sandbox)
    done = await _run(task, sandbox, shell, scoring.timeout)
    (shortened := Output(_MAX_LOG)).add(done.output.encode())
    log = shortened.text()
    if done.status is None:
        return Grade(
            0.0,
            False,
            "test_timeout",
            log=f"{log}\nThe tests were stopped after {scoring.timeout:g} seconds.".lstrip("\n"),
        )

    if task.tests.parser:
        tests = PARSERS[task.tests.parser](done.output)
        own = float(share_passed(tests) == 1) if tests else None
        missing = f"The output holds no result that the {task.tests.parser} parser reads."
    else:
        tests, own = parse_pytest(done.output), await _read_reward(sandbox, scoring.reward_key)
        missing = f"The tests wrote no number to {' or '.join(_REWARD_FILES)}."
    passed = own is not None and own >= 1
    if not passed and sandbox.out_of_memory:
        return Grade(0.0, False, "test_out_of_memory", log=log)
    if own is None:
        return Grade(0.0, False, "no_result", log=f"{log}\n{missing}".lstrip("\n"))
    # A script that writes 0 though all its pytest tests pass has checked something else as well.
    share = share_passed(tests) if tests and not passed and share_passed(tests) < 1 else own
    reward = {"task": own, "share": share, "all_or_nothing": float(passed)}[scoring.reward]
    return Grade(reward + scoring.pass_bonus * passed, passed, tests=tests, log=log)


async def _run(task: TerminalTask, sandbox: Sandbox, shell: Shell, timeout: float) -> Completed:
    tests, script = task.tests, task.tests.script
    if tests.same_shell:
        return await shell.run(script.command_line(), timeout=timeout, max_output=_MAX_OUTPUT)
    argv = [*script.interpreter, script.path]
    if task.interactive:
        argv = ["bash", "-c", f'{START_UP}; exec "$@"', "bash", *argv]
    return await sandbox.run(argv, env=script.env, user=tests.user, timeout=timeout, max_output=_MAX_OUTPUT)


async def _read_reward(sandbox: Sandbox, key: str | None) -> float | None:
    for path in _REWARD_FILES:
        if (data := await sandbox.get(path, max_bytes=_MAX_LOG)) is not None:
            return parse_reward(data, key)
    return None
