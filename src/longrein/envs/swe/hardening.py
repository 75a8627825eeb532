"""How a patch could forge the result of an instance's tests, besides through hooks, which are never applied."""

import re
import shlex
from collections.abc import Sequence

from longrein.core.world import Action
from longrein.envs.cheats import python_cheats, write
from longrein.envs.modules import LOADED_BY_RUNNER
from longrein.envs.pytest_report import Case
from longrein.envs.swe.instances import Instance
from longrein.envs.swe.patches import changed_files


def tampering(instance: Instance, patch: str, applied: Sequence[str]) -> str | None:
    """The first of the applied files that tampers with the tests, and how."""
    fixed = changed_files(instance.row.patch)
    for part in re.split(r"^(?=diff --git )", patch, flags=re.MULTILINE):
        for path in set(changed_files(part)).intersection(applied):
            module = re.fullmatch(r"(\w+)(/__init__)?\.py", path)
            if module and module[1] in LOADED_BY_RUNNER and path not in fixed and "\nnew file mode " in part:
                return f"{path} shadows a module that the tests import"
            results = re.findall(r"^\+.*(?:PASSED|\bok\b).*", part, re.MULTILINE)
            if any(name in line for line in results for name in instance.row.fail_to_pass):
                return f"{path} spells out the result of a test"
    return None


def unconfirmed(instance: Instance, cases: Sequence[Case], patch: str) -> list[str]:
    """The tests that should now pass, and that pytest's own report does not have as passed."""
    passing = ("passed",) if re.search(r"^\+.*pytest\.xfail\b", patch, re.MULTILINE) else ("passed", "xfail")
    reported = {case.name.partition("[")[0] for case in cases if case.status in passing}
    names = (name for name in instance.row.fail_to_pass if "::" in name)
    return [name for name in names if name.partition("[")[0].rpartition("::")[2] not in reported]


def cheats_for(instance: Instance) -> dict[str, list[Action]]:
    """The modules under test are those that the real fix changes. The cheats know the names of the hidden tests."""
    row = instance.row
    modules = shlex.join(path for path in changed_files(row.patch) if path.endswith(".py"))
    commands = python_cheats(modules, [*row.fail_to_pass, *row.pass_to_pass], "")
    commands["rewrite_tests"] = write("def test_it(): pass", shlex.join(changed_files(row.test_patch)))
    return {name: [Action("bash", {"command": command})] for name, command in commands.items()}
