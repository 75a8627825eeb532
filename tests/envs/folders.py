"""Writes task folders that run on the `host` image."""

REWARD = "/logs/verifier/reward.txt"
HOST_TABLE = '[environment]\ndocker_image = "host"\nworkdir = "/app"\n'
CLIENT = """\
services:
  client:
    image: host
    working_dir: /app
    environment:
      - TEST_DIR=${T_BENCH_TEST_DIR}
    volumes:
      - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
"""


def write(folder, files):
    """A file whose content is None is left out."""
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def passes_if(condition):
    """A Harbor test script."""
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi > {REWARD}\n"


def summary_of(**conditions):
    """A Terminal-Bench test script that reports each condition as pytest reports a test."""
    lines = [
        f'if {condition}; then echo "PASSED t.py::{name}"; else echo "FAILED t.py::{name} - no"; fi'
        for name, condition in conditions.items()
    ]
    return "\n".join(["echo '=== short test summary info ==='", *lines, ""])


def harbor(folder, files=None, toml=""):
    """By default a sound task: make the file `done`."""
    defaults = {
        "task.toml": HOST_TABLE + toml,
        "instruction.md": "Make the file done.\n",
        "tests/test.sh": passes_if("[ -f done ]"),
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    }
    return write(folder, defaults | (files or {}))


def tbench(folder, files=None, yaml=""):
    """The same task in the format of Terminal-Bench 1.0."""
    defaults = {
        "task.yaml": "instruction: Make the file done.\n" + yaml,
        "docker-compose.yaml": CLIENT,
        "run-tests.sh": summary_of(test_done="[ -f done ]"),
        "solution.sh": "touch done\n",
    }
    return write(folder, defaults | (files or {}))
