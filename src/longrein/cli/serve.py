"""`longrein serve`."""

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config


def serve(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Run the gateway alone, to try an agent by hand. Ctrl-C ends it and stores the episode."""
    config = read_config(arguments, dry_run, as_json)

    from longrein.cli.display import display
    from longrein.jobs import serve as job
    from longrein.system.running import run_job

    def announce(serving: job.Serving) -> None:
        if as_json:
            print_json(serving)
        else:
            typer.echo(f"export OPENAI_BASE_URL={serving.base_url} OPENAI_API_KEY={serving.api_key}")
            root = serving.base_url.removesuffix("/v1")
            typer.echo(f"export ANTHROPIC_BASE_URL={root} ANTHROPIC_API_KEY={serving.api_key}")

    with display():
        run_job(job.serve(config, announce))
