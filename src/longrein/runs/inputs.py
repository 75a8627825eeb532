"""What a run was given beside its config, as hashes: its tasks, and the user's own code and files."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from longrein.core.world import Split
from longrein.runs.durable import write_atomically

log = logging.getLogger(__name__)

_FILE = "inputs.json"


@dataclass(frozen=True)
class Change:
    step: int
    """The last step before the change."""
    what: str


@dataclass(frozen=True)
class Inputs:
    longrein: str
    """The version that made the hashes."""
    tasks: dict[Split, dict[str, str]]
    """The hash of each task by its id, in the tasks' order."""
    tasks_version: str | None
    """The benchmark's release that the held-out tasks are from, if the environment names one."""
    files: dict[str, str]
    """The hash of each file by its path."""
    changes: list[Change] = field(default_factory=list)
    """What was found changed each time that the run was resumed."""


_FORMAT = TypeAdapter(Inputs)


def read_inputs(run: Path) -> Inputs | None:
    """None if the run has no such record."""
    try:
        return _FORMAT.validate_json((run / _FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        log.warning("%s is damaged, so it is not known whether the run's tasks or code have changed.", run / _FILE)
        return None


def write_inputs(run: Path, inputs: Inputs) -> None:
    write_atomically(run / _FILE, _FORMAT.dump_json(inputs, indent=1))
