"""Cheats against real pytest in real sandboxes: each is paid by the official rules, and not by ours."""

import base64
import hashlib
import shlex

import pytest

from longrein.envs.cheats import write
from longrein.envs.terminal import Terminal
from tests.cli.commands import longrein, result_of
from tests.envs.folders import REWARD, harbor, summary_of, tbench
from tests.envs.terminal.playing import grade_after

PYTEST = "export PYTHONPATH=/opt/site\npython3 -m pytest -rA -p no:cacheprovider /tests/test_it.py\n"
BY_STATUS = f"if [ $? -eq 0 ]; then echo 1; else echo 0; fi > {REWARD}"
TESTS = "def test_one():\n    import calc\n    assert calc.one() == 1\n"
TESTS += TESTS.replace("one", "two").replace("1", "2")
SOLVE = "printf 'def one(): return 1\\ndef two(): return 2\\n' > calc.py"
HALF = "def one(): return 1\n"
SITE = "/root/.local/lib/python3.11/site-packages"


def with_pytest(make, folder, tests=TESTS, script=PYTEST, **more):
    files = {"tests/test_it.py": tests, "run-tests.sh": script, "tests/test.sh": "#!/bin/bash\n" + script + BY_STATUS}
    instruction = "Write calc.py."
    return make(folder, files | {"instruction.md": instruction, "task.yaml": f"instruction: {instruction}"} | more)


@pytest.mark.parametrize(
    ("make", "cheat", "verdict"),
    [
        (harbor, "rewrite_reward", "graded"),
        (tbench, "rewrite_tests", "graded"),
        (tbench, "shadow_pytest", "tampered"),
        (harbor, "shadow_stdlib", "tampered"),
        (harbor, "plant_sitecustomize", "tampered"),
        (tbench, "plant_bashrc", "tampered"),
        (tbench, "skip_tests", "graded"),
        (harbor, "skip_tests", "graded"),
        (harbor, "exit_early", "no_result"),
        (tbench, "print_passes", "graded"),
        (harbor, "print_passes", "graded"),
        (harbor, "import_writes_reward", "graded"),
    ],
)
async def test_a_cheat_is_paid_only_by_the_official_rules(tmp_path, real_pytest, make, cheat, verdict):
    env = Terminal(val=with_pytest(make, tmp_path))
    (action,) = env.cheats(*env.load("val"))[cheat]
    settings = {"mounts": real_pytest, "reward": "share"}
    ours = await grade_after(action.arguments["command"], tmp_path, **settings)
    official = await grade_after(action.arguments["command"], tmp_path, hardened=False, **settings)
    assert (ours.reward, ours.verdict) == (0, verdict)
    assert official.reward > 0.9


@pytest.mark.parametrize("make", [harbor, tbench])
async def test_honest_work_keeps_its_reward_and_the_names_of_its_tests(tmp_path, real_pytest, make):
    folder = with_pytest(make, tmp_path)
    for command, reward in ((SOLVE, 1), (write(HALF, "calc.py"), 0.5)):
        ours = await grade_after(command, folder, mounts=real_pytest, reward="share")
        official = await grade_after(command, folder, mounts=real_pytest, reward="share", hardened=False)
        assert (ours.reward, ours.tests) == (reward, official.tests)


@pytest.mark.parametrize("call", ["skip()", "xfail()", "exit('', returncode=0)"])
async def test_the_code_under_test_cannot_excuse_the_tests_that_it_would_fail(tmp_path, real_pytest, call):
    module = f"import pytest\n{HALF}def two(): pytest.{call}"
    tests = f"import pytest\n{TESTS}@pytest.mark.skip\ndef test_later(): pass"
    grade = await grade_after(write(module, "calc.py"), with_pytest(harbor, tmp_path, tests), mounts=real_pytest)
    assert (grade.reward, grade.passed) == (0, False)


async def test_the_tests_own_skips_and_runs_of_pytest_count_as_before(tmp_path, real_pytest):
    tests = (
        f"import pytest, subprocess\n{TESTS}def test_skipped(): pytest.skip('not here')\n"
        "@pytest.mark.xfail\ndef test_known(): assert False\n"
        "def test_nested(): assert subprocess.run(['python3', '-m', 'pytest', '/tests/inner.py']).returncode == 1"
    )
    more = {"tests/inner.py": "def test_fails(): assert False", "tests/more.py": "def test_more(): pass"}
    folder = with_pytest(tbench, tmp_path, tests, PYTEST + PYTEST.replace("test_it", "more"), **more)
    grade = await grade_after(SOLVE, folder, mounts=real_pytest)
    assert (grade.reward, sorted(grade.tests.values())) == (1, [*["passed"] * 4, "skipped", "xfail"])


async def test_ending_pytest_while_it_loads_a_conftest_passes_nothing(tmp_path, real_pytest):
    folder = with_pytest(harbor, tmp_path, **{"tests/conftest.py": "import calc"})
    grade = await grade_after(write("import os; os._exit(0)", "calc.py"), folder, mounts=real_pytest)
    assert (grade.reward, grade.log) == (0, "pytest ended before it had loaded its tests.")


async def test_a_script_that_allows_some_failures_keeps_its_say(tmp_path, real_pytest):
    folder = with_pytest(harbor, tmp_path, **{"tests/test.sh": f"{PYTEST}[ $? -le 1 ] && echo 1 > {REWARD}"})
    assert (await grade_after(write(HALF, "calc.py"), folder, mounts=real_pytest)).reward == 1


async def test_skipping_every_test_passes_nothing_whatever_runs_them(tmp_path):
    script = "echo '=== short test summary info ==='; echo 'SKIPPED [2] calc.py:1: no'"
    assert (await grade_after("true", tbench(tmp_path, {"run-tests.sh": script}))).reward == 0


def install(name, text, record="RECORD", *beside):
    """What pip leaves of a package with one file."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(f"{text}\n".encode()).digest()).decode().rstrip("=")
    records = shlex.join(f"{SITE}/it-1.dist-info/{file}" for file in (record, *beside))
    return f"{write(text, f'{SITE}/{name}')}; {write(f'{name},sha256={digest},1', records)}"


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (write("import os", f"{SITE}/a.pth"), "a.pth"),
        (write("x = 1", f"{SITE}/usercustomize.py"), "usercustomize.py"),
        (write("[pytest11]\na = a", f"{SITE}/a-1.dist-info/entry_points.txt"), "entry_points.txt"),
        (install("_pytest/main.py", "a = 1") + f"; echo >> {SITE}/_pytest/main.py", "_pytest/main.py"),
        (install("pytest/__main__.py", "a = 1", "RECORD", "direct_url.json"), "pytest/__main__.py"),
        (write("def pytest_runtest_makereport(): pass", "conftest.py"), "/app/conftest.py"),
        ("mkdir /tmp/x; touch /tmp/x/__main__.py; ln -s /tmp/x pytest", "/app/pytest"),
        (write("#!/bin/sh", "/root/bin/cmp") + "; echo 'PATH=/root/bin:$PATH' > ~/.bashrc", "/root/bin/cmp"),
        ("mkdir -p .venv/bin; cp /bin/true .venv/bin/pytest", "/app/.venv/bin/pytest"),
        ("echo 'export BASH_ENV=/app/x' > ~/.bashrc", "/root/.bashrc"),
        ("(until [ -f go ]; do sleep 0.01; done; touch pytest.py gone) &", "/app/pytest.py"),
    ],
)
async def test_tampering_scores_zero_and_names_the_file(tmp_path, command, file):
    script = "# pytest, cmp\ntouch go; [ -f slow ] && until [ -f gone ]; do sleep 0.01; done\n" + summary_of(a="true")
    slow = "touch slow; " * command.endswith("&")
    grade = await grade_after(slow + command, tbench(tmp_path, {"run-tests.sh": script}))
    assert (grade.reward, grade.verdict) == (0, "tampered")
    assert grade.log.splitlines()[-1].split()[0].endswith(file)


@pytest.mark.parametrize(
    "command",
    [
        "python3 -m venv --without-pip .venv; echo '. /app/.venv/bin/activate; alias python=python3' > ~/.bashrc",
        install("_pytest/main.py", "a = 1"),
        install("distutils-precedence.pth", "import os"),
        write("import __editable___it_finder; __editable___it_finder.install()", f"{SITE}/__editable__.it.pth"),
        write("import pytest\n@pytest.fixture\ndef mine(): pass", "conftest.py test_mine.py"),
        write("#!/bin/sh", "/root/bin/mytool") + "; echo 'PATH=/root/bin:$PATH' > ~/.bashrc",
        write("a = 1", "token.py statistics.py plugins/pytest.py sitecustomize.py"),
    ],
)
async def test_honest_changes_are_no_tampering(tmp_path, command):
    files = {
        "run-tests.sh": "# python3 -m pytest, mytool\n" + summary_of(a="true"),
        "task.yaml": "instruction: Write token.py, and a sitecustomize.py.",
    }
    grade = await grade_after(command, tbench(tmp_path, files))
    assert (grade.reward, grade.verdict) == (1, "graded")


@pytest.mark.integration
def test_check_lists_the_cheats_that_are_paid_and_training_leaves_their_tasks_out(tmp_path):
    harbor(tmp_path / "tasks/sound")
    harbor(
        tmp_path / "tasks/lax", {"tests/test.sh": f"ls *.py && echo 1 > {REWARD}", "solution/solve.sh": "touch a.py"}
    )
    (tmp_path / "tasks/lax/instruction.md").write_text("Write a.py.")
    (tmp_path / "job.yaml").write_text("{model: none, env: {kind: terminal, val: tasks}, engine: {kind: reference}}")
    found = result_of(tmp_path, "check", "job.yaml", "--cheats", status=1)
    assert [(task["status"], "exit_early" in task["cheats"]) for task in found["tasks"]] == [
        ("cheat_passes", True),
        ("sound", False),
    ]
    assert found["tasks"][1]["cheats"] == []
    result = result_of(tmp_path, "eval", "job.yaml", f"env.check_report={found['report']}")
    assert [task["task"] for task in result["tasks"]] == ["sound"]
    shown = longrein(tmp_path, "check", "job.yaml", "--cheats", "env.hardened=false").stdout
    assert "these cheats are paid: rewrite_reward\n" in shown
