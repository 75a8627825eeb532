"""`longrein worker`."""

from typing import Annotated

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config


def worker(
    arguments: Arguments = None,
    host: Annotated[str, typer.Option(help="Whoever reaches this address can start episodes.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Play episodes on request, as an AgentCore app. Ctrl-C ends it."""
    config = read_config(arguments, dry_run, as_json)

    from longrein.cli.display import display
    from longrein.jobs import worker as job
    from longrein.system.running import run_job

    def announce(working: job.Working) -> None:
        print_json(working) if as_json else typer.echo(f"Listening at {working.url}")

    with display():
        run_job(job.work(config, host, port, announce))
