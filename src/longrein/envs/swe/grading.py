"""Grading a patch in a fresh workspace. swebench reads the log and decides."""

import asyncio
import tempfile
from collections.abc import Sequence
from typing import Any

from swebench.harness.constants import END_TEST_OUTPUT, START_TEST_OUTPUT, EvalType, ResolvedStatus
from swebench.harness.grading import get_eval_tests_report, get_logs_eval, get_resolution_status
from swebench.harness.log_parsers import PARSER_REGISTRY
from swebench.harness.utils import make_test_spec

from longrein.core.errors import Fault
from longrein.core.output import Output
from longrein.core.sandbox import SandboxLost
from longrein.core.world import Grade
from longrein.envs.pytest_report import Recorder
from longrein.envs.swe.hardening import tampering, unconfirmed
from longrein.envs.swe.instances import Instance
from longrein.envs.swe.patches import changed_files, is_for_tests
from longrein.envs.swe.workspace import BadPatch, Workspace

_COMPILED = (".pyx", ".pxd", ".pxi", ".tp", ".c", ".cc", ".cpp", ".h")
_REBUILD = "[ -f meson.build ] || [ ! -f setup.py ] || python setup.py build_ext --inplace"
_RUN = 'cat >"$0" && exec bash "$0" </dev/null 2>&1'
_MAX_OUTPUT = 64 * 1024**2
_MAX_LOG = 1024**2


def check_parser(instance: Instance) -> None:
    if _parser(instance) not in PARSER_REGISTRY:
        raise Fault(f"{instance.place}: log_parser: swebench has no {_parser(instance)}; one is parse_log_pytest")


async def grade(instance: Instance, workspace: Workspace, patch: str, timeout: float, hardened: bool = True) -> Grade:
    """With no patch, the tests run on the repository as it is."""
    try:
        # Staging lists the paths that the patch changes. No file changes before `apply`, which takes those to skip.
        changed = (await workspace.run_script("stage", stdin=patch)).stdout.split("\0")[:-1] if patch else []
        fixed, tests = changed_files(instance.row.patch), changed_files(instance.row.test_patch)
        for_tests = [path for path in changed if path in tests or is_for_tests(path, fixed)]
        if changed and changed == for_tests:
            return Grade(
                0.0, False, "empty_patch", log="The patch changes only tests, their hooks or their runner's config."
            )
        if hardened and (finding := tampering(instance, patch, [path for path in changed if path not in for_tests])):
            return Grade(0.0, False, "tampered", log=finding)
        skipped = "".join(f"{path}\0" for path in for_tests if path in tests or path not in fixed)
        await workspace.run_script("apply", stdin=skipped)
        if not instance.row.eval_script:
            await workspace.run_script("add-tests", stdin=instance.row.test_patch.removesuffix("\n") + "\n")
        return await _test(instance, workspace, changed, timeout, patch if hardened else None)
    except BadPatch as error:
        return Grade(0.0, False, "bad_patch", log=f"The patch, or the test patch after it, does not apply: {error}")
    except SandboxLost as error:
        return Grade(
            0.0, False, "test_out_of_memory" if workspace.sandbox.out_of_memory else "no_result", log=str(error)
        )


async def _test(
    instance: Instance, workspace: Workspace, changed: Sequence[str], timeout: float, suspect: str | None
) -> Grade:
    """Given the `suspect` patch, a pass must also be in pytest's own report."""
    spec, sandbox = _spec(instance, changed), workspace.sandbox
    await sandbox.begin_tests()
    argv = ["bash", "-c", _RUN, "/tmp/eval.sh"]
    if recorder := None if suspect is None else Recorder.for_tests(spec.eval_script, "/tmp"):
        argv = recorder.wrap(argv)
    done = await sandbox.run(argv, stdin=spec.eval_script.encode(), timeout=timeout, max_output=_MAX_OUTPUT)
    log = Output(_MAX_LOG)
    log.add(done.output.encode())
    if done.status is None:
        return Grade(0.0, False, "test_timeout", log=f"{log.text()}\nThe tests were stopped after {timeout:g} seconds.")
    resolved, tests = await asyncio.to_thread(_read, spec, done.output)
    if resolved and recorder and (cases := await recorder.read(sandbox, done.output)) is not None:
        failed = dict.fromkeys(unconfirmed(instance, cases, suspect or ""), "failed")
        resolved, tests = not failed, tests | failed
    if not resolved and sandbox.out_of_memory:
        return Grade(0.0, False, "test_out_of_memory", log=log.text())
    return Grade(float(resolved), resolved, "graded" if tests else "no_result", tests, log.text())


def _parser(instance: Instance) -> str:
    name = instance.row.log_parser or instance.repository.parser
    return name if name.startswith("parse_log_") else f"parse_log_{name}"


def _spec(instance: Instance, changed: Sequence[str]) -> Any:
    row, repository = instance.row, instance.repository
    command = (row.test_command or repository.test_command(row.version, row.test_patch)).replace("\r\n", "\n")
    rebuild = _REBUILD if any(path.endswith(_COMPILED) for path in changed) else ""
    lines = [repository.before_tests, rebuild, f": '{START_TEST_OUTPUT}'", "(", command, ")", f": '{END_TEST_OUTPUT}'"]
    script = row.eval_script or "\n".join(lines)
    if script.count("\r\n") == script.count("\n"):  # If only some lines end so, they are a patch's own.
        script = script.replace("\r\n", "\n")
    own = {"eval_script": script, "log_parser": _parser(instance)}
    return make_test_spec({**row.model_dump(by_alias=True), **own})


def _read(spec: Any, output: str) -> tuple[bool, dict[str, str]]:
    """Return whether the instance is resolved, and each deciding test's status. A log without results gives none."""
    with tempfile.NamedTemporaryFile("w", errors="replace") as file:
        file.write(output)
        file.flush()
        try:
            statuses, found = get_logs_eval(spec, file.name)
        except (LookupError, ValueError):  # the patch's code can print what a parser does not expect
            return False, {}
    if not found:
        return False, {}
    wanted = {"FAIL_TO_PASS": spec.FAIL_TO_PASS, "PASS_TO_PASS": spec.PASS_TO_PASS}
    report = get_eval_tests_report(statuses, wanted, eval_type=EvalType(spec.eval_type))
    words = {"success": "passed", "failure": "failed"}
    tests = {name: word for kind in wanted for key, word in words.items() for name in report[kind][key]}
    return get_resolution_status(report) == ResolvedStatus.FULL.value, tests
