"""`longrein doctor`."""

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config


def doctor(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Say what this machine can run, and how to get what is missing."""
    from longrein.cli.display import display, printable
    from longrein.jobs import doctor as job
    from longrein.system.running import run_job

    config = read_config(arguments, dry_run, as_json)
    with display():
        result = run_job(job.doctor(config))
    if as_json:
        print_json(result)
    else:
        for title, checks in (("This machine", result.machine), ("This config", result.config)):
            typer.echo(title)
            for check in checks:
                row = f"  {'ok' if check.ok else 'no':4}{check.name:12}{check.detail}"
                typer.echo(printable(row.replace("\n", "\n" + " " * 18)))
    raise typer.Exit(not result.ready)
