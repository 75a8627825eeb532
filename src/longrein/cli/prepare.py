"""`longrein prepare`."""

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config


def prepare(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Fetch the model and the agent, and build the tasks' images, so that a run needs no network for them."""
    from longrein.cli.display import display, printable
    from longrein.jobs import prepare as job
    from longrein.system.running import run_job

    config = read_config(arguments, dry_run, as_json)
    with display() as progress:
        result = run_job(job.prepare(config, progress))
    if as_json:
        print_json(result)
    else:
        lines = [f"Tasks ready: {result.tasks}"]
        lines += [f"Tasks that failed: {', '.join(result.failed)}"] if result.failed else []
        lines += [f"Model: {result.model}"] if result.model else []
        typer.echo(printable("\n".join(lines)))
    raise typer.Exit(bool(result.failed))
