"""A terminal task, whichever format it was written in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from longrein.core.sandbox import Blueprint
from longrein.core.world import Task
from longrein.envs.files import read_bytes, read_text

TESTS = "/tests"
"""Where both formats put the tests."""

IDLE = ("sh", "-c", "sleep infinity")
"""The main command that both formats give to a container that has nothing to run."""

_CANARY = re.compile(rb"canary[ -](GUID|string)|NEVER APPEAR IN TRAINING", re.IGNORECASE)


@dataclass(frozen=True)
class Copy:
    """A file, or a folder's contents, to be put in the sandbox."""

    source: Path
    target: str
    """Relative to the working folder, unless absolute."""


@dataclass(frozen=True)
class Script:
    """One of a task's own scripts, and the files that enter the sandbox with it."""

    path: str
    """Its place in the sandbox."""
    files: tuple[Copy, ...]
    interpreter: tuple[str, ...] = ("bash",)
    env: Mapping[str, str] = field(default_factory=dict)
    repaired: str | None = None
    """Its text, if it was saved in a way that no shell reads, as with Windows line ends."""


@dataclass(frozen=True)
class Keystrokes:
    """One step of a solution that is typed into a terminal."""

    text: str
    enter: bool
    blocks: bool
    """Whether the next step waits for this one's command to end."""
    seconds: float
    """The longest wait if it blocks, or else the pause after it."""


@dataclass(frozen=True)
class Solution:
    script: Script
    text: str | None
    """The script's text if it is short and needs no file beside it, so that an agent could have typed it."""


@dataclass(frozen=True)
class Healthcheck:
    """A command that succeeds once the task's services are up."""

    command: str
    timeout: float
    interval: float
    patience: float
    """For how long it may go on failing."""


@dataclass(frozen=True)
class Tests:
    script: Script
    timeout: float
    parser: str | None
    """What reads the results from the script's output. None if it writes a reward file."""
    user: str | None = None
    same_shell: bool = False
    """Whether they run in the agent's shell, to see its variables and its folder."""


@dataclass(frozen=True)
class TerminalTask(Task):
    folder: Path
    instruction: str
    blueprint: Blueprint
    tests: Tests
    solution: Solution | tuple[Keystrokes, ...] | None
    timeout: float | None = None
    """The agent's time."""
    files: tuple[Copy, ...] = ()
    """Put in before the agent starts."""
    folders: tuple[str, ...] = ()
    """Made before the agent starts, for anyone to write in."""
    interactive: bool = False
    """Whether its shells read the start-up files, as those in a terminal do."""
    warm_up: float = 0
    """The time that its services get before the agent starts."""
    healthcheck: Healthcheck | None = None
    difficulty: str = ""
    tags: tuple[str, ...] = ()
    canary: bool = False
    """Whether it carries a benchmark's request not to be trained on."""


def has_canary(*paths: Path) -> bool:
    return any(_CANARY.search(read_bytes(path)) for path in paths)


def read_script(source: Path) -> tuple[str, str | None]:
    """A script's first line, and its text if that needs repair. Past that line it may hold any bytes."""
    first = read_bytes(source).partition(b"\n")[0]
    if b"\r" in first or first.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        text = read_text(source)
        return text.partition("\n")[0], text
    return first.decode(errors="replace"), None


def read_solution(source: Path, script: Script, *, alone: bool) -> Solution:
    """`alone` says that no other file comes with the script."""
    text = script.repaired or read_bytes(source).decode(errors="replace")
    folder = script.path.rpartition("/")[0]
    bound = re.search(rf"BASH_SOURCE|dirname \W*0|(?<![\w/]){folder}/|[\0\r\ufffd]", text)
    plain = alone and not bound and not script.env and script.interpreter[-1].endswith(("bash", "/sh"))
    return Solution(script, text if plain and len(text) < 50_000 else None)
