"""The commands. Each one reads its arguments, runs its job and prints the result. Its docstring is its help."""

import json
import os
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from longrein.cli import reports
from longrein.cli.options import Arguments, DryRun, Json, read_config
from longrein.system.running import Progress

_SHOW_CURSOR = b"\x1b[?25h\n"

T = TypeVar("T")
Run = Annotated[Path, Argument(metavar="RUN", help="The folder of a training run or an eval.", show_default=False)]
Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Folders of training runs or evals.", show_default=False)]
Against = Annotated[Path | None, Option(metavar="RUN", help="Compare with the latest held-out rewards of this run.")]
Cheats = Annotated[bool, Option("--cheats", help="Also play known reward hacks, and list those that are paid.")]
Repeat = Annotated[int, Option(min=1, help="Try each task this many times, to find flaky ones.")]
Host = Annotated[str, Option(help="The address to listen on. Anyone who can reach it has access, with no password.")]


def train(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Train the model behind the agent, by default with GRPO. Running it again with the same `out` resumes the run."""
    config = read_config(arguments, dry_run, as_json)
    config.tune_process()
    from longrein.jobs.train import train

    result = _run(lambda progress: train(config, progress), lambda: reports.stopped_training(config.out))
    if as_json:
        _echo(reports.training(result), err=True)
    _print(result, reports.training(result), as_json)


def evaluate(
    arguments: Arguments = None, against: Against = None, as_json: Json = False, dry_run: DryRun = False
) -> None:
    """Evaluate the model on the `val` tasks, without training. Running it again resumes an interrupted eval."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.cli.display import display
    from longrein.jobs.compare import compare, held_out_rewards
    from longrein.jobs.evaluate import evaluate
    from longrein.runs.folder import RunFolder

    if against:  # A mistake here should not cost a whole eval, and the folder may soon hold a later one.
        held_out_rewards(against := RunFolder(against).readable().path)
    result = _run(lambda progress: evaluate(config, progress), lambda: "Stopped. The same command resumes this eval.")
    if not as_json:
        _echo(reports.evaluation(result, config.validation.group_size))
    with display():
        comparison = compare(against, Path(result.out)) if against else None
    if as_json:
        typer.echo(json.dumps(asdict(result) | ({"against": asdict(comparison)} if comparison else {})))
    elif comparison:
        _echo(["", *reports.comparison(comparison, str(against), result.out)])


def compare(runs: Runs, as_json: Json = False) -> None:
    """Compare the latest held-out rewards of two runs, or rank more. The test is paired, on the tasks that all have."""
    from longrein.cli.display import display
    from longrein.jobs.compare import compare, rank

    if len(runs) < 2:
        raise typer.BadParameter("name at least two runs")
    if len(runs) == 2:
        with display():
            comparison = compare(*runs)
        _print(comparison, reports.comparison(comparison, *map(str, runs)), as_json)
    else:
        with display():
            ranking = rank(runs)
        _print(ranking, reports.ranking(ranking), as_json)


def check(
    arguments: Arguments = None,
    repeat: Repeat = 1,
    cheats: Cheats = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Check that each task's reference solution passes, and that doing nothing fails. The policy is not loaded."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.jobs.check import check

    result = _run(lambda progress: check(config, progress, repeat=repeat, cheats=cheats))
    _print(result, reports.check(result), as_json)
    raise typer.Exit(not all(finding.is_usable for finding in result.tasks))


def doctor(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Report what this machine can run, and how to install what is missing."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.jobs.doctor import doctor

    result = _run(lambda _: doctor(config))
    _print(result, reports.diagnosis(result), as_json)
    raise typer.Exit(not result.ready)


def prepare(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Download the model and the agent, and build the tasks' images. A run then needs no network for them."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.jobs.prepare import prepare

    result = _run(lambda progress: prepare(config, progress))
    _print(result, reports.preparation(result), as_json)
    raise typer.Exit(bool(result.failed))


def serve(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Serve the model through the gateway, to try an agent by hand. Ctrl-C stops it and stores the episode."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.jobs.serve import ServerInfo, serve

    def announce(server: ServerInfo) -> None:
        urls = {"OPENAI": server.base_url, "ANTHROPIC": server.base_url.removesuffix("/v1")}
        exports = (f"export {api}_BASE_URL={url} {api}_API_KEY={server.api_key}" for api, url in urls.items())
        _print(server, exports, as_json)

    _run(lambda _: serve(config, announce))


def worker(
    arguments: Arguments = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8080,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Run a rollout worker, which plays episodes on request as an AgentCore app. Ctrl-C stops it."""
    config = read_config(arguments, dry_run, as_json)
    from longrein.jobs.worker import work

    _run(lambda _: work(config, host, port, _announcer("Listening at", as_json)))


def view(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="The run folders to show.", show_default=False)],
    host: Host = "127.0.0.1",
    port: Annotated[int | None, Option(min=0, max=65535, help="The port. The default is 8642, if it is free.")] = None,
    as_json: Json = False,
) -> None:
    """Show the curves, tasks and episodes of runs in a browser, even while they train. Ctrl-C stops it."""
    from longrein.viewer.server import serve_viewer

    with suppress(KeyboardInterrupt):
        _run(lambda _: serve_viewer(runs, host, port, _announcer("The viewer is at", as_json)))


def convert(
    file: Annotated[Path, Argument(metavar="FILE", help="A config of AReaL or NeMo Gym.", show_default=False)],
    as_json: Json = False,
) -> None:
    """Convert another trainer's config to longrein's. Each key that could not be carried over is listed."""
    from longrein.jobs.convert import convert
    from longrein.system.yaml_text import dump

    notes = reports.conversion(result := convert(file))
    if not as_json:
        typer.echo(dump(result.config))
    _print(result, (f"# {line}".rstrip() for line in notes), as_json)
    if not (as_json or sys.stdout.isatty()):  # The comments have gone to a file.
        _echo(notes, err=True)


def export(
    run: Run,
    messages: Annotated[bool, Option("--messages", help="Print chat messages instead of token ids.")] = False,
    predictions: Annotated[bool, Option("--predictions", help="Print a SWE-bench predictions file.")] = False,
    atif: Annotated[bool, Option("--atif", help="Print trajectories in Harbor's format, ATIF.")] = False,
    sample: Annotated[int, Option(help="Which episode of each task --predictions takes, counted from 0.")] = 0,
) -> None:
    """Print a run's episodes as JSON Lines."""
    from longrein.core.chat import dump_json
    from longrein.runs import export as episodes
    from longrein.runs.export import export_atif

    lines = export_atif(run) if atif else episodes.export(run, messages)
    for line in episodes.predictions(run, sample) if predictions else lines:
        typer.echo(dump_json(line))


def _run(job: Callable[[Progress], Coroutine[Any, Any, T]], if_stopped: Callable[[], str] | None = None) -> T:
    """Run a job while showing its progress and its log."""
    from longrein.cli.display import display
    from longrein.system.running import run_job

    try:
        with display() as progress:
            return run_job(job(progress), _exit_at_once)
    except KeyboardInterrupt:
        if if_stopped:
            _echo([if_stopped()], err=True)
        raise


def _exit_at_once() -> None:
    """What the job has started ends with this process, however that ends."""
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(130)


def _print(result: Any, lines: Iterable[str], as_json: bool) -> None:
    _echo([json.dumps(asdict(result), default=str)] if as_json else lines)


def _announcer(phrase: str, as_json: bool) -> Callable[[str], None]:
    return lambda url: typer.echo(json.dumps({"url": url}) if as_json else f"{phrase} {url}")


def _echo(lines: Iterable[str], err: bool = False) -> None:
    typer.echo(reports.printable("\n".join(lines)), err=err)
