"""Running the real command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from longrein.runs.folder import RunFolder
from tests.forked import forked

COMMAND = [sys.executable, "-m", "longrein"]


def longrein(folder, *arguments):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = forked(folder, arguments, stdout.name, stderr.name)
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read(), stderr.read())


def from_scratch(folder, *arguments):
    """In a new interpreter."""
    return subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, text=True)


def result_of(folder, *arguments, status=0):
    done = longrein(folder, *arguments, "--json")
    assert done.returncode == status, done.stderr
    assert done.stdout.startswith("{"), done.stdout
    return json.loads(done.stdout)


def started(folder, *arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen([*COMMAND, *arguments], cwd=folder, stdout=pipe, stderr=pipe, text=True)


def metric(run, name):
    with RunFolder(Path(run)).reading() as database:
        return database.metric(name)


def exported(folder, *arguments):
    return [json.loads(line) for line in longrein(folder, "export", *arguments).stdout.splitlines()]
