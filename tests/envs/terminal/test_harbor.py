"""Harbor's format beyond one instruction and one test script. Harbor's own models must take each task here."""

import logging
import sys
import sysconfig
import tomllib
import typing
import warnings
from pathlib import Path

import pytest
import typing_extensions
from mcp.types import CallToolResult

from longrein.core.errors import Fault
from longrein.core.masking import mask
from longrein.core.sandbox import Dockerfile, Limits
from longrein.envs.loading import load_selected
from longrein.envs.terminal import Terminal, harbor_schema
from longrein.envs.terminal.mcp_client import result_text
from tests.cli.commands import exported, result_of
from tests.envs.folders import HOST_TABLE, REWARD, harbor, passes_if, write
from tests.envs.terminal.playing import grade_after, playing, use

pytestmark = pytest.mark.integration

SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


@pytest.fixture(autouse=True)
def harbor_needs_python_3_12(monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)


def harbors_config(folder):
    from harbor.models.task.config import TaskConfig

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return TaskConfig.model_validate(tomllib.loads((folder / "task.toml").read_text()))


def read(folder):
    harbors_config(folder)
    (task,) = load_selected(Terminal(val=folder), "val")
    return task


def in_steps(folder, top="", first="", files=None):
    """Three steps, each of which wants the file of its name."""
    tables = "".join(f'[[steps]]\nname = "{name}"\n{first * (name == "a")}\n' for name in "abc")
    own = {"task.toml": f"{top}\n{HOST_TABLE}{tables}", "tests/test.sh": passes_if('[ -f "$(cat /tests/wanted)" ]')}
    for name in "abc":
        own |= {f"steps/{name}/instruction.md": f"Make {name}.", f"steps/{name}/tests/wanted": name}
        own |= {f"steps/{name}/solution/solve.sh": "cp /solution/file $(cat /solution/file)"}
        own |= {f"steps/{name}/solution/file": name}
    read(write(folder, own | (files or {})))
    return folder


def test_each_of_harbors_keys_is_acted_on_or_named():
    from harbor.models.task import config

    tables = {
        config.TaskConfig: (harbor_schema.TaskFile, set()),
        config.StepConfig: (harbor_schema.StepTable, set()),
        config.AgentConfig: (harbor_schema.AgentTable, {"allowed_hosts"}),
        config.VerifierConfig: (harbor_schema.Verifier, {"allowed_hosts"}),
        config.EnvironmentConfig: (harbor_schema.Machine, {"allowed_hosts", "gpu_types"}),
        config.SolutionConfig: (harbor_schema.Oracle, set()),
        config.HealthcheckConfig: (harbor_schema.Probe, set()),
        config.MCPServerConfig: (harbor_schema.Server, set()),
        config.ArtifactConfig: (harbor_schema.Kept, {"destination"}),
        config.VerifierCollectConfig: (harbor_schema.Hook, set()),
    }
    for theirs, (ours, named) in tables.items():
        assert theirs.model_fields.keys() - ours.model_fields.keys() == named
        for name in ours.model_fields.keys() & theirs.model_fields.keys() - {"network_mode", "schema_version"}:
            defaults = ours.model_fields[name].default, theirs.model_fields[name].default
            assert defaults[0] == defaults[1] or not all(isinstance(value, str | float | int) for value in defaults)


def test_keys_that_are_not_acted_on_are_named(tmp_path, caplog):
    toml = f'artifacts = ["/app"]\n{HOST_TABLE}network_mode = "allowlist"\nallowed_hosts = ["a.test"]\ncolour = 1'
    with caplog.at_level(logging.WARNING):
        task = read(harbor(tmp_path / "odd", {"task.toml": toml}))
    assert task.ignored == ("environment.allowed_hosts", "environment.colour", "artifacts")
    assert "longrein does not act on environment.colour, in the task.toml of odd" in caplog.text


@pytest.mark.parametrize(
    "toml",
    [
        "",
        "allow_internet = false",
        'allow_internet = false\nnetwork_mode = "public"',
        'network_mode = "no-network"\n[verifier]\nnetwork_mode = "public"',
        '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.test"]',
        f"allow_internet = false\n{SEPARATE}",
        'allow_internet = false\n[verifier.environment]\ncpus = 2\nmemory = "1.5G"',
        'cpus = 0.5\nmemory_mb = 300\nstorage = "2G"\n[verifier.environment]\nnetwork_mode = "no-network"',
    ],
)
def test_networks_and_limits_are_those_that_harbor_resolves(tmp_path, toml):
    from harbor.models.task.verifier_mode import resolve_effective_verifier_env_config

    task, config = read(harbor(tmp_path, toml=toml)), harbors_config(tmp_path)
    own = resolve_effective_verifier_env_config(config, None)
    assert bool(own) == bool(task.tests.container)
    agent = config.agent.explicit_phase_policy() or config.environment.resolve_baseline()
    tests = config.verifier.explicit_phase_policy() or (own or config.environment).resolve_baseline()
    limits = task.blueprint.limits, (task.tests.container or task).blueprint.limits
    offline = [policy.network_mode != "public" for policy in (agent, tests)]
    assert [limits[0].agent_offline, limits[1].tests_offline] == offline
    for ours, theirs in zip(limits, (config.environment, own or config.environment), strict=True):
        sizes = (size and size * 2**20 for size in (theirs.memory_mb, theirs.storage_mb))
        assert ours == Limits(theirs.cpus, *sizes, ours.agent_offline, ours.tests_offline)


def test_the_task_that_harbor_itself_writes_is_read_whole(tmp_path):
    from harbor.cli.init import _init_task

    for steps in (0, 2):
        _init_task(f"me/of-{steps}", tmp_path, steps=steps)
        for instruction in tmp_path.rglob("instruction.md"):
            instruction.write_text("Do it.")
        task = read(tmp_path / f"of-{steps}")
        assert (len(task.steps), task.ignored) == (steps or 1, ())


@pytest.mark.parametrize(
    ("top", "first", "work", "reward", "parts"),
    [
        ("", "", "abc", 1, [1, 1, 1]),
        ("", "", "_bc", 2 / 3, [0, 1, 1]),
        ("", "", "a", 1 / 3, [1]),
        ('multi_step_reward_strategy = "final"', "", "__c", 1, [0, 0, 1]),
        ('multi_step_reward_strategy = "final"', "", "ab", 0, [1, 1]),
        ("", "min_reward = 1", "_bc", 0, [0]),
        ("", "min_reward = {reward = 0.5}", "ab_", 2 / 3, [1, 1, 0]),
    ],
)
async def test_the_reward_of_several_steps(tmp_path, top, first, work, reward, parts):
    async with playing(in_steps(tmp_path, top, first)) as world:
        for number, name in enumerate(work):
            if number and not await world.respond("Done."):
                break
            assert await use(world, "bash", command=f"touch {name}; cat /tests/* 2>/dev/null; true") == "(no output)"
        grade = await world.grade()
    assert (grade.reward, grade.passed, list(grade.parts.values())) == (pytest.approx(reward), reward == 1, parts)


@pytest.mark.parametrize("hardened", ["true", "false"])
def test_each_step_is_a_new_conversation_in_the_same_sandbox(tmp_path, hardened):
    set_up = {"steps/b/workdir/setup.sh": "[ -f a ] && mv data ready", "steps/b/workdir/data": ""}
    in_steps(tmp_path / "task", files=set_up | {"steps/c/tests/test.sh": passes_if("[ -f c -a -f ready ]")})
    (tmp_path / "job.yaml").write_text(f"{{model: none, env: {{kind: terminal, val: task, hardened: {hardened}}}}}")
    assert [task["status"] for task in result_of(tmp_path, "check", "job.yaml")["tasks"]] == ["sound"]
    result = result_of(tmp_path, "eval", "job.yaml", "engine.kind=reference", "validation.group_size=1")
    (episode,) = exported(tmp_path, result["out"], "--messages")
    assert (episode["reward"], episode["reward_parts"]) == (1, {"a": 1, "b": 1, "c": 1})
    assert [call["messages"][1]["content"] for call in episode["calls"][::2]] == ["Make a.", "Make b.", "Make c."]


async def test_tests_in_their_own_container_get_only_the_artifacts(tmp_path):
    toml = f'artifacts = ["/tmp/one", {{source = "/app/out", exclude = ["*.log"]}}]\n{HOST_TABLE}{SEPARATE}'
    toml += '[[verifier.collect]]\ncommand = "cp /tmp/private /logs/artifacts/state"'
    script = f"find /app /tmp /logs/artifacts -type f -printf '%p %m\\n' | sort; echo 1 > {REWARD}"
    read(harbor(tmp_path, {"task.toml": toml, "tests/test.sh": script}))
    work = "mkdir -p out/sub /logs/artifacts; touch /tmp/{one,private} out/sub/{run,a.log}; chmod +x out/sub/run"
    grade = await grade_after(f"{work}; ln -s /tests out/link", tmp_path)
    assert (grade.reward, grade.log) == (1, "/app/out/sub/run 755\n/logs/artifacts/state 644\n/tmp/one 644\n")


def test_the_tests_own_image_comes_before_the_agents(tmp_path):
    task = read(harbor(tmp_path, {"tests/Dockerfile": "FROM base"}, SEPARATE))
    assert task.tests.container.blueprint.image == Dockerfile(tmp_path / "tests/Dockerfile", tmp_path / "tests")
    task = read(harbor(tmp_path / "named", toml='[verifier.environment]\ndocker_image = "judge"'))
    assert (task.tests.container.blueprint.image, task.tests.bundled) == ("judge", True)


async def test_the_system_prompt_lists_the_skills(tmp_path):
    files = {"environment/skills/pdf/SKILL.md": "---\nname: pdfs\ndescription: Reads them.\n---\nUse pdftotext."}
    read(harbor(tmp_path, files | {"environment/skills/bare/SKILL.md": "Just text."}, 'skills_dir = "/app/skills"'))
    async with playing(tmp_path) as world:
        listed = world.instructions.splitlines()[1:]
    assert listed == ["- bare (/app/skills/bare/SKILL.md)", "- pdfs (/app/skills/pdf/SKILL.md): Reads them."]


@pytest.mark.parametrize(("transport", "route"), [("stdio", ""), ("sse", "sse"), ("streamable-http", "mcp")])
async def test_the_agent_gets_the_tools_of_the_tasks_mcp_servers(tmp_path, transport, route):
    mounts = {"/opt/python": Path(sys.base_prefix), "/opt/site": Path(sysconfig.get_path("purelib"))}
    argv = ["env", "PYTHONPATH=/opt/site", "LD_LIBRARY_PATH=/opt/python/lib", "/opt/python/bin/python3"]
    argv += ["/app/server.py", transport]
    files = {"environment/server.py": Path(__file__).with_name("mcp_server.py").read_text()}
    toml = f'[[environment.mcp_servers]]\nname = "files"\ntransport = "{transport}"\n'
    if route:
        toml += f'url = "http://localhost:8000/{route}"\n[environment.healthcheck]\n'
        toml += f'command = "{" ".join(argv)} >/dev/null 2>&1 &"'
    else:
        toml += f'command = "env"\nargs = {argv[1:]}'
    read(harbor(tmp_path, files, toml))
    async with playing(tmp_path, mounts=mounts) as world:
        assert [tool.name for tool in world.tools if not tool.is_shell] == ["files_bash", "finish"]
        assert await use(world, "files_bash") == "not the shell"
        assert "name" in await use(world, "finish")
        assert await use(world, "finish", name="done") == "made done"
        await use(world, "bash", command="kill -9 $(grep -l server.py /proc/*/cmdline | cut -d/ -f3)")
        assert "made" not in await use(world, "finish", 2, name="more")
        assert (await world.grade()).passed


def said(text):
    return {"type": "text", "text": text}


def resource(**contents):
    return {"type": "resource", "resource": {"uri": "file:///a", **contents}}


@pytest.mark.parametrize(
    ("content", "fields", "text"),
    [
        ([], {"structuredContent": {"größe": 1}}, '{"größe": 1}'),
        ([], {"structuredContent": {"result": []}}, '{"result": []}'),
        ([said("One row.")], {"structuredContent": {"rows": [7]}}, 'One row.\n{"rows": [7]}'),
        ([said('{"a":1}')], {"structuredContent": {"a": 1}}, '{"a":1}'),
        ([said("7")], {"structuredContent": {"result": "7"}}, "7"),
        ([said("7"), said("8")], {"structuredContent": {"result": [7, 8]}}, "7\n8"),
        ([resource(text="code")], {}, "[file:///a]\ncode"),
        ([resource(blob="Y29kZQ==")], {}, "[file:///a]\ncode"),
        ([resource(blob="/w==")], {}, "[file:///a, which cannot be shown]"),
        ([{"type": "resource_link", "name": "a", "uri": "file:///a", "description": "B."}], {}, "[a](file:///a) B."),
        (
            [{"type": "image", "data": "", "mimeType": "image/png"}],
            {},
            "[image, which cannot be shown: the image is no PNG, JPEG, GIF or WebP file]",
        ),
        ([{"type": "audio", "data": "", "mimeType": "audio/wav"}], {}, "[audio, which cannot be shown]"),
        ([said("No such row.")], {"isError": True}, "Error: No such row."),
        ([said("Error executing tool")], {"isError": True}, "Error executing tool"),
    ],
)
def test_the_model_gets_all_that_an_mcp_result_says_once(content, fields, text):
    assert result_text(CallToolResult.model_validate({"content": content, **fields})) == text


def with_header(folder, header):
    toml = f'[[environment.mcp_servers]]\nname = "a"\nurl = "http://localhost:8000"\nheaders = {{{header}}}'
    return Terminal(val=harbor(folder, toml=toml), host_variables=["ACCESS", "PLACE", "TWO"]).load("val")[0]


def test_an_mcp_header_takes_the_hosts_variables_and_a_credential_is_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCESS", "open-sesame")
    monkeypatch.setenv("PLACE", "north-west")
    task = with_header(tmp_path, 'Authorization = "Bearer ${ACCESS}", Region = "${PLACE}/${ZONE:-b}"')
    harbors_config(tmp_path)
    assert task.mcp_servers[0].headers == {"Authorization": "Bearer open-sesame", "Region": "north-west/b"}
    assert (mask("open-sesame in north-west"), "sesame" in repr(task)) == ("*** in north-west", False)


@pytest.mark.parametrize(
    ("value", "cause"),
    [("${HOME}", "name it in env.host_variables"), ("${TWO}", "a line break"), ("${A:-${B}}", "neither ${NAME} nor")],
)
def test_an_mcp_header_that_cannot_be_filled_is_refused(tmp_path, monkeypatch, value, cause):
    monkeypatch.setenv("TWO", "two\nlines")
    assert cause in with_header(tmp_path, f'Authorization = "Bearer {value}"').cause


async def test_harborignore_leaves_out_of_the_tests_what_harbor_does(tmp_path):
    from harbor.models.task.file_filter import TaskFileFilter

    names = ["a.log", "keep.log", "data", "old/run.sh", "old/keep.log", "in/a.log", "in/b.log", "in/data", "in/old"]
    files = {f"tests/{name}": "#!/bin/sh\r\n" for name in names} | {".harborignore": "*"}
    files |= {"tests/.harborignore": "*.log\n!keep.log\n/data\nold/\n", "tests/in/.harborignore": "!b.log\n"}
    folder = harbor(tmp_path, files | {"solution/.harborignore": "*.md", "solution/notes.md": ""})
    (folder / "tests/link").symlink_to("old/run.sh")
    kept = sorted(map(str, TaskFileFilter(folder).select(folder / "tests").relative_paths))
    task = read(folder)
    async with playing(folder) as world:
        await task.tests.script.put(world.sandbox)
        found = (await world.sandbox.run(["find", "/tests", "-printf", "%P\\n"])).stdout.split()
    assert sorted(found) == kept == ["in", "in/b.log", "in/data", "in/old", "keep.log", "test.sh"]
    assert ("/tests/old/run.sh" in task.tests.script.texts, "touch done" in task.solution.text) == (False, True)


def test_a_script_that_harborignore_leaves_out_is_missing(tmp_path):
    assert read(harbor(tmp_path / "a", {"solution/.harborignore": "*.sh"})).solution is None
    (broken,) = Terminal(val=harbor(tmp_path / "b", {"tests/.harborignore": "*.sh"})).load("val")
    assert "test.sh: a .harborignore leaves it out" in broken.cause


async def test_an_mcp_server_that_does_not_start_makes_the_episode_void(tmp_path):
    folder = harbor(tmp_path, toml='[[environment.mcp_servers]]\nname = "a"\ntransport = "stdio"\ncommand = "none"')
    with pytest.raises(Fault, match="its MCP server a did not start"):
        await grade_after("true", folder)
