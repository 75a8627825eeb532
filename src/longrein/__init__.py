"""longrein trains the model behind any agent with reinforcement learning, and leaves the agent as it is.

Each job takes a config, by default the starter's, and overrides, as its command does. Both may be dicts, which may hold
functions. It returns what the command prints with `--json`. Jobs import their parts when they are called, so importing
longrein is instant.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from longrein.core.errors import InputError, JobError
from longrein.system.tuning import set_torch_defaults

__all__ = ["InputError", "JobError", "check", "evaluate", "train"]

set_torch_defaults()

Source = str | Path | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any]


def train(config: Source = None, overrides: Overrides = (), *, progress: bool = True) -> dict[str, Any]:
    """Train, or resume the run in `out`."""
    from longrein.jobs.train import train

    return _run(train, config, overrides, progress)


def evaluate(config: Source = None, overrides: Overrides = (), *, progress: bool = True) -> dict[str, Any]:
    """Play the `val` tasks without learning."""
    from longrein.jobs.evaluate import evaluate

    return _run(evaluate, config, overrides, progress)


def check(
    config: Source = None, overrides: Overrides = (), *, repeat: int = 1, cheats: bool = False, progress: bool = True
) -> dict[str, Any]:
    """For each task, see that the reference solution passes, and that doing nothing and any `cheats` fail."""
    from longrein.jobs.check import check

    return _run(check, config, overrides, progress, repeat=repeat, cheats=cheats)


def _run(
    job: Callable[..., Coroutine[Any, Any, Any]], source: Source, overrides: Overrides, is_shown: bool, **options: Any
) -> dict[str, Any]:
    from longrein.cli.display import display
    from longrein.config.schema import load_config
    from longrein.core.importing import forget_files
    from longrein.system.running import Progress, run_job

    forget_files()
    config = load_config(source, overrides)
    config.tune_process()
    with display() if is_shown else nullcontext(Progress()) as progress:
        return asdict(run_job(job(config, progress, **options)))
