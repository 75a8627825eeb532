"""The `convert` job translates another trainer's config into longrein's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longrein.core.errors import InputError
from longrein.jobs.convert.areal import from_areal
from longrein.jobs.convert.nemo_gym import agents_in, from_nemo_gym
from longrein.jobs.convert.source import Source


@dataclass(frozen=True)
class ConvertResult:
    config: dict[str, Any]
    left_out: dict[str, str]
    """Each key that was not carried over, and why."""
    notes: list[str]
    """Where the meaning differs, and what is left to do."""


def convert(path: Path) -> ConvertResult:
    source = Source(path)
    if agents_in(source):
        config = from_nemo_gym(source)
    elif source.under("actor"):
        config = from_areal(source)
    else:
        raise InputError(f"{path}: expected AReaL's config, with `actor`, or NeMo Gym's, with `responses_api_agents`")
    return ConvertResult(_without_unset(config), source.left_out(), source.notes)


def _without_unset(value: Any) -> Any:
    """Remove the keys that the file left unset."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in ((k, _without_unset(v)) for k, v in value.items()) if item not in (None, {}, [])}
