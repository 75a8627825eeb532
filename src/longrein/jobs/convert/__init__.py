"""The `convert` job: another trainer's config as one of ours."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longrein.core.errors import InputError
from longrein.jobs.convert.areal import from_areal
from longrein.jobs.convert.nemo_gym import agents_in, from_nemo_gym
from longrein.jobs.convert.source import Source


@dataclass(frozen=True)
class Converted:
    config: dict[str, Any]
    left_out: dict[str, str]
    """Each key that was not carried over, and why."""
    notes: list[str]
    """Where the meaning differs, and what is left to do."""


def convert(path: Path) -> Converted:
    source = Source(path)
    if agents_in(source):
        config = from_nemo_gym(source)
    elif source.under("actor"):
        config = from_areal(source)
    else:
        raise InputError(f"{path}: expected AReaL's config, with `actor`, or NeMo Gym's, with `responses_api_agents`")
    return Converted(_tidied(config), source.left_out(), source.notes)


def _tidied(value: Any) -> Any:
    """Without what the file left unset."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in ((k, _tidied(v)) for k, v in value.items()) if item not in (None, {}, [])}
