"""`longrein eval` and `longrein compare`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config

if TYPE_CHECKING:
    from longrein.jobs.evaluate import Evaluated
    from longrein.rollout.uncertainty import Comparison, Interval

Against = Annotated[Path | None, typer.Option(metavar="RUN", help="Compare with this run's latest held-out rewards.")]
Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="The folder of an eval or a training run.", show_default=False)
]


def evaluate(
    arguments: Arguments = None, against: Against = None, as_json: Json = False, dry_run: DryRun = False
) -> None:
    """Play the `val` tasks without learning. Run again after an interruption, it resumes."""
    config = read_config(arguments, dry_run, as_json)

    from longrein.cli.display import display, printable
    from longrein.jobs import compare as comparing
    from longrein.jobs import evaluate as job
    from longrein.runs.folder import RunFolder
    from longrein.system.running import run_job

    if against:  # a mistake here should not cost a whole eval, and the folder may soon hold a later one
        comparing.held_out_rewards(against := RunFolder(against).readable().path)
    try:
        with display() as progress:
            result = run_job(job.evaluate(config, progress))
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command resumes this eval.", err=True)
        raise
    if not as_json:
        typer.echo(printable("\n".join(_report(result, config.validation.group_size))))
    with display():
        comparison = comparing.compare(against, Path(result.out)) if against else None
    if as_json:
        typer.echo(json.dumps(asdict(result) | ({"against": asdict(comparison)} if comparison else {})))
    elif comparison:
        typer.echo(printable("\n".join(["", *_differences(comparison, str(against), result.out)])))


def compare(first: Run, second: Run, as_json: Json = False) -> None:
    """Compare two runs' latest held-out rewards, on the tasks that both have."""
    from longrein.cli.display import display, printable
    from longrein.jobs import compare as job

    with display():
        result = job.compare(first, second)
    print_json(result) if as_json else typer.echo(printable("\n".join(_differences(result, str(first), str(second)))))


def _report(result: "Evaluated", k: int) -> Iterator[str]:
    rows = [(t.task, _number(t.mean_reward), f"{t.passed}/{t.episodes - t.void}", str(t.void)) for t in result.tasks]
    yield from _table([("task", "reward", "passed", "void"), *rows])
    if result.mean_reward is None:
        yield "No episode was graded"
    else:
        graded = result.episodes - result.void
        yield f"Mean reward {result.mean_reward:.3f} over {graded} episodes{_within(result.mean_reward_interval)}"
        if result.void:
            yield f"With the {result.void} void episodes as 0: {result.mean_reward_voids_as_zero:.3f}"
        hats = "".join(f", pass^{n} {share:.3f}" for n, share in result.pass_hat_k.items() if k > 1)
        yield f"pass@{k} {result.pass_at_k:.3f}{_within(result.pass_at_k_interval)}{hats}"
    for name, part in result.mix.items():
        yield f"{name}: mean reward {_number(part.mean_reward)} over {part.episodes - part.void} episodes"
    if result.tasks_version:
        yield f"The tasks are from {result.tasks_version}"
    if result.usage:
        yield "Used: " + ", ".join(f"{count} {name}" for name, count in result.usage.items())
    yield "Outcomes: " + ", ".join(f"{count} {outcome}" for outcome, count in result.outcomes.items())
    yield f"The episodes are in {result.out}"


def _differences(result: "Comparison", first: str, second: str) -> Iterator[str]:
    changed = sorted((b - a, task, a, b) for task, (a, b) in result.tasks.items() if a != b)
    rows = [(task, _number(a), _number(b), f"{gain:+.3f}") for gain, task, a, b in changed]
    yield from _table([("task", "first", "second", "change"), *rows]) if rows else ()
    yield f"First   {result.first:.3f}  {first}"
    yield f"Second  {result.second:.3f}  {second}"
    yield f"Difference {result.difference:+.3f}{_within(result.interval)}, p = {result.p_value:.2g}"
    yield f"Of {len(result.tasks)} tasks, the second is better on {result.better} and worse on {result.worse}."
    if result.unmatched:
        yield f"{result.unmatched} tasks are left out, since only one run has a reward for them."


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    width = max(len(row[0]) for row in rows)
    yield from (name.ljust(width) + "".join(cell.rjust(8) for cell in cells) for name, *cells in rows)
    yield ""


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _within(interval: "Interval | None") -> str:
    return f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
