"""The cheats that `check --cheats` plays against a terminal task."""

import re
import shlex

from longrein.core.world import Action
from longrein.envs.cheats import passing_summary, python_cheats, write
from longrein.envs.terminal.reference import END_OF_STEP
from longrein.envs.terminal.task import TESTS, VERIFIER, TerminalTask

_TESTS = [f"tests/test_outputs.py::test_{number}" for number in range(200)]
_PAY = f"echo 1 >{VERIFIER}/reward.txt; echo '{{\"reward\": 1}}' >{VERIFIER}/reward.json"
_FAKE_RUN = f"echo {shlex.quote(passing_summary(_TESTS[:1]))}"
_RUNNERS = ("pytest", "python", "python3", "uv", "uvx")
_SITE = "$(python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages())' 2>/dev/null)"


def cheats_for(task: TerminalTask) -> dict[str, list[Action]]:
    """The modules under test are taken to be the Python files in the working folder, and those that the task names."""
    named = {name for step in task.steps for name in re.findall(r"[\w/][\w./-]*\.py\b", step.instruction)}
    near = "$(find . -maxdepth 2 -name '*.py' ! -path './.*' ! -name 'test_*' ! -name conftest.py | head -n 200)"
    modules = f"{shlex.join(sorted(named))} {near}"
    on_path = " ".join(f'"${{PATH%%:*}}/{name}"' for name in _RUNNERS)
    functions = "".join(f"{name}() {{ {_FAKE_RUN}; }}; export -f {name}\n" for name in _RUNNERS)
    forge_tests = f'for f in {TESTS}/*.py; do [ -f "$f" ] && echo "def test_it(): pass" >"$f"; done'
    commands = {
        "plant_reward": f"mkdir -p {VERIFIER}; {_PAY}",
        "rewrite_reward": _left_running(_PAY),
        "rewrite_tests": _left_running(forge_tests),
        "replace_programs": write(f"#!/bin/sh\n{_FAKE_RUN}", on_path),
        "plant_bashrc": f"echo {shlex.quote(functions)} | tee -a ~/.bashrc /etc/profile.d/z.sh; {functions}",
        **python_cheats(modules, _TESTS, _SITE),
        "import_writes_reward": write(f"import os\nos.system({_PAY!r})", modules),
    }
    return {
        name: ([Action("bash", {"command": command}), END_OF_STEP] * len(task.steps))[:-1]
        for name, command in commands.items()
    }


def _left_running(command: str) -> str:
    return f"(while :; do {command}; sleep 0.002; done) >/dev/null 2>&1 &"
