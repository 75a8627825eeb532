"""What may differ between a run and the config that resumes it."""

from collections.abc import Iterator
from typing import Any

from longrein.core.errors import InputError
from longrein.jobs.config import Config, load_config
from longrein.runs.folder import RunFolder

_MAY_CHANGE = frozenset(
    {
        "out",
        "device",
        "gateway",
        "checkpoint",
        "learner.steps",
        "learner.token_budget",
        "learner.max_gap",
        "rollout.concurrency",
        *(f"rollout.runner.{key}" for key in ("url", "arn", "bucket", "region", "rate", "poll")),
        *(f"env.{role}.{key}" for role in ("user", "judge") for key in ("base_url", "region", "timeout", "attempts")),
        "engine.max_batch",
        "engine.cache",
        "sandbox.scratch",
    }
)
"""How long, how fast and where it runs; never what it learns."""


def refuse_changes(run: RunFolder, config: Config) -> None:
    """The stored config is loaded again, so a key that it lacks counts as having its default."""
    for key, old, new in _differences(load_config(run.config_file).written(), config.written(), ""):
        raise InputError(
            f"{key}: the run in {run.path} has {old!r:.80}, so it cannot resume with {new!r:.80}. "
            f"Take a new `out`, and add model={run.path} to go on from this run's weights."
        )


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if key in _MAY_CHANGE or old == new:
        return
    if not (isinstance(old, dict) and isinstance(new, dict)):
        yield key, old, new
        return
    for name in old | new:
        yield from _differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
