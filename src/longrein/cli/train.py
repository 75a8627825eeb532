"""`longrein train`."""

import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config

if TYPE_CHECKING:
    from longrein.jobs.train import Trained

_SHOWN = 600
"""Characters of each text in the example."""


def train(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Train the model behind the agent. Run again with the same `out`, it resumes."""
    config = read_config(arguments, dry_run, as_json)

    from longrein.cli.display import display
    from longrein.jobs import train as job
    from longrein.system.running import run_job

    try:
        with display() as progress:
            result = run_job(job.train(config, progress))
    except KeyboardInterrupt:
        typer.echo(f"Stopped. The same command resumes {config.out} from its last checkpoint.", err=True)
        raise
    typer.echo(_report(result), err=as_json)
    if as_json:
        print_json(result)


def _report(result: "Trained") -> str:
    from longrein.cli.display import printable
    from longrein.runs.example import before_and_after

    lines = []
    if len(result.val) > 1:
        first, last = result.val[0], result.val[-1]
        if example := before_and_after(Path(result.out), int(first["step"]), int(last["step"])):
            for title, text in example.items():
                lines += ["", title, textwrap.indent(printable(text.strip()[:_SHOWN]), "    ")]
        lines += ["", f"Held-out reward: {first['mean_reward']:.2f} before, {last['mean_reward']:.2f} after."]
    if result.tasks_version:
        lines.append(printable(f"The held-out tasks are from {result.tasks_version}."))
    lines += [printable(f"Changed after step {change.step}: {change.what}.") for change in result.changes]
    view = f"See its curves and episodes: longrein view {shlex.quote(result.out)}"
    return "\n".join([*lines, f"The model after {result.steps} steps is in {result.model}", view])
