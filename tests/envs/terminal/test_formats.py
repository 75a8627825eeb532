"""What is read from a task's folder."""

import pytest

from longrein.core.sandbox import Dockerfile
from longrein.core.world import Broken
from longrein.envs.terminal import Terminal
from longrein.envs.terminal.task import Copy
from tests.envs.folders import CLIENT, HOST_TABLE, harbor, tbench


def read(folder, **settings):
    (task,) = Terminal(val=folder, **settings).load("val")
    return task


def test_a_harbor_task(tmp_path):
    toml = """
        metadata = {difficulty = "hard", tags = ["git"]}
        agent = {timeout_sec = 90, user = 1000}
        verifier = {timeout_sec = 45, env = {MODE = "strict"}}
        environment = {build_timeout_sec = 70, cpus = 2, workdir = "/srv", env = {LEVEL = "${LEVEL:-3}"}}
    """
    files = {
        "task.toml": toml,
        "environment/Dockerfile": "FROM base\n",
        "instruction.md": "<!-- our canary GUID 1 -->\n\n# Title\nDo it.\n",
        "tests/test.sh": "#!/usr/bin/env python3\n",
    }
    task = read(harbor(tmp_path, files))
    assert (task.instruction, task.canary) == ("# Title\nDo it.", True)
    assert (task.timeout, task.tests.timeout, task.blueprint.build_timeout) == (90, 45, 70)
    assert task.blueprint.image == Dockerfile(tmp_path / "environment/Dockerfile", tmp_path / "environment")
    assert (task.blueprint.workdir, task.user, task.blueprint.env) == ("/srv", "1000", {"LEVEL": "3"})
    assert (task.tests.script.interpreter, task.tests.script.env) == (("/usr/bin/env", "python3"), {"MODE": "strict"})
    assert (task.difficulty, task.tags, task.files) == ("hard", ("git",), ())


@pytest.mark.parametrize(
    ("value", "text"), [("3", "3"), ("2.5", "2.5"), ("true", "true"), ("2025-01-02", "2025-01-02")]
)
def test_labels_may_hold_any_value(tmp_path, value, text):
    first = harbor(tmp_path / "a", toml=f"[metadata]\ndifficulty = {value}\ntags = [{value}, {{a = 1}}]")
    second = tbench(tmp_path / "b", yaml=f"difficulty: {value}\ntags: {value}")
    for folder in (first, second):
        assert read(folder, difficulty=text, tags=text).difficulty == text


def test_a_terminal_bench_task_with_one_plain_container_needs_no_compose(tmp_path):
    compose = """
services:
  client:
    build: {context: client, dockerfile: Other, target: last, args: [VERSION=2]}
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    entrypoint: /start --name "two words"
    command: [sh, -c, "echo $$HOME"]
    user: 1000
    ports: ["80:80"]
    env_file: more.env
    environment: {TEST_DIR: $T_BENCH_TEST_DIR, DEBUG: true, PORT: 80, COLOUR: , UNSET: }
    volumes: ["${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}", "./data:/data:ro", "cache:/cache"]
"""
    files = {"docker-compose.yaml": compose, "client/Other": "", "data/x": "", ".env": "COLOUR=red", "more.env": "A=1"}
    task = read(tbench(tmp_path, files, "max_agent_timeout_sec: 7\nmax_test_timeout_sec: 8\ntags:\n"))
    blueprint = task.blueprint
    assert blueprint.image == Dockerfile(tmp_path / "client/Other", tmp_path / "client", {"VERSION": "2"}, "last")
    assert (blueprint.entrypoint, blueprint.command) == (("/start", "--name", "two words"), ("sh", "-c", "echo $HOME"))
    assert blueprint.env == {"A": "1", "TEST_DIR": "/tests", "DEBUG": "true", "PORT": "80", "COLOUR": "red"}
    assert (blueprint.user, blueprint.compose) == ("1000", None)
    assert (task.files, task.folders) == ((Copy(tmp_path / "data", "/data"),), ("/logs", "/cache"))
    assert (task.timeout, task.tests.timeout) == (7, 8)
    assert task.warm_up > 0


def test_what_only_compose_can_give_is_named(tmp_path):
    compose = CLIENT + "      - /srv/data:/data\n    tmpfs: [/small]\n  db:\n    image: postgres\n"
    found = read(tbench(tmp_path, {"docker-compose.yaml": compose})).blueprint.compose
    assert (found.service, found.needs) == ("client", ("the service db", "the key tmpfs", "the host's /srv/data"))
    assert found.variables["T_BENCH_TEST_DIR"] == "/tests"


def test_a_harbor_compose_file_adds_to_the_dockerfile(tmp_path):
    compose = "services:\n  main:\n    environment: [URL=http://db]\n  db:\n    image: postgres\n"
    files = {"task.toml": "", "environment/Dockerfile": "", "environment/docker-compose.yaml": compose}
    blueprint = read(harbor(tmp_path, files)).blueprint
    assert (blueprint.image.context, blueprint.env) == (tmp_path / "environment", {"URL": "http://db"})
    assert (blueprint.compose.service, blueprint.compose.needs) == ("main", ("the service db",))


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${SET:-b} ${EMPTY:-b} ${UNSET:-b}", "a b b"),
        ("${SET-b} ${EMPTY-b} ${UNSET-b}", "a  b"),
        ("${SET:+b} ${EMPTY:+b} ${EMPTY+b} ${UNSET+b}", "b  b "),
        ("${UNSET:-${SET}x} $SET/$$SET ${SET:?why}", "ax a/$SET a"),
    ],
)
def test_compose_variables(tmp_path, written, value):
    compose = f'services: {{client: {{image: host, environment: {{X: "{written}"}}}}}}'
    task = read(tbench(tmp_path, {"docker-compose.yaml": compose, ".env": "SET=a\nEMPTY=\n"}))
    assert task.blueprint.env == {"X": value}


def test_text_that_looks_like_a_number_or_a_boolean(tmp_path):
    compose = "services: {client: {image: host, environment: {A: no, B: True, 010: 3.10}}}"
    task = read(tbench(tmp_path, {"docker-compose.yaml": compose}, "tags: [007, 1.10, no]\n"))
    assert (tuple(task.tags), task.blueprint.env) == (("007", "1.10", "no"), {"A": "no", "B": "true", "010": "3.1"})


def test_a_task_reads_only_the_host_variables_that_the_config_names(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hush")
    compose = "services: {client: {image: host, environment: [TOKEN, 'A=${TOKEN}', 'B=${FROM_FILE}']}}"
    first = tbench(tmp_path / "first", {"docker-compose.yaml": compose, ".env": "FROM_FILE=${TOKEN}"})
    second = harbor(tmp_path / "second", toml='[verifier.env]\nKEY = "${TOKEN}"')
    assert "hush" not in repr(read(first))
    assert "name it in env.host_variables" in read(second).cause
    assert read(first, host_variables="TOKEN").blueprint.env["TOKEN"] == "hush"
    assert read(second, host_variables="TOKEN").tests.script.env == {"KEY": "hush"}


@pytest.mark.parametrize("make", [harbor, tbench])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_descriptions_saved_on_windows_read_the_same(tmp_path, make, encoding):
    clean = read(make(tmp_path))
    for path in tmp_path.glob("*.*"):
        if path.suffix != ".sh":
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read(tmp_path) == clean


@pytest.mark.parametrize(
    ("make", "files", "cause"),
    [
        (harbor, {"task.toml": "[agent]\ntimeout_sec = \n"}, "task.toml: not valid TOML: Invalid value (at line 2"),
        (harbor, {"task.toml": "[agent]\ntimeout_sec = -1\n"}, "task.toml: agent.timeout_sec: should be greater"),
        (harbor, {"task.toml": ""}, "Dockerfile: no such file"),
        (harbor, {"task.toml": None}, "neither task.toml nor task.yaml"),
        (harbor, {"task.toml": HOST_TABLE + "gpus = 1\n[[steps]]\nname = 'a'"}, "an accelerator"),
        (harbor, {"instruction.md": None}, "instruction.md: No such file"),
        (harbor, {"instruction.md": "\n"}, "instruction is empty"),
        (harbor, {"tests/test.sh": None}, "test.sh: No such file"),
        (tbench, {"task.yaml": "instruction: a\n  b: [\n"}, "task.yaml, line 2: not valid YAML"),
        (tbench, {"task.yaml": "instruction: a\nwritten: !!int soon\n"}, "task.yaml: not valid YAML"),
        (tbench, {"task.yaml": ""}, "task.yaml: expected keys with values, found nothing"),
        (tbench, {"task.yaml": "tags: []"}, "task.yaml: instruction: must be given"),
        (tbench, {"task.yaml": "instruction: a\nparser_name: junit"}, "parser_name: should be 'pytest'"),
        (tbench, {"docker-compose.yaml": "services: {web: {image: a}}"}, "must be named client; there are web"),
        (tbench, {"docker-compose.yaml": "services: {client: {}}"}, "neither `image` nor `build`"),
        (tbench, {"docker-compose.yaml": "services: {client: {image: '${A:?}'}}"}, "needs the variable A"),
        (tbench, {"docker-compose.yaml": "services: {client: {command: a 'b}}"}, "command: No closing"),
        (tbench, {"solution.sh": None, "solution.yaml": "- block: true"}, "solution.yaml, item 1: command: must"),
    ],
)
def test_a_malformed_task_names_the_place_and_the_cause(tmp_path, make, files, cause):
    task = read(make(tmp_path, files))
    assert isinstance(task, Broken)
    assert cause in task.cause
