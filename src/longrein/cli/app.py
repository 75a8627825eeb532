"""The list of commands, and how their errors become messages and exit statuses."""

import sys

import typer

from longrein.cli.check import check
from longrein.cli.doctor import doctor
from longrein.cli.evaluate import evaluate
from longrein.cli.export import export
from longrein.cli.init import init
from longrein.cli.prepare import prepare
from longrein.cli.serve import serve
from longrein.cli.train import train
from longrein.cli.worker import worker
from longrein.core.errors import Fault, InputError, JobError

app = typer.Typer(
    help="Train the model behind any agent with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command()(train)
app.command("eval")(evaluate)
app.command()(check)
app.command()(prepare)
app.command()(serve)
app.command()(worker)
app.command()(export)
app.command()(init)
app.command()(doctor)


def main() -> None:
    try:
        app(prog_name="longrein")
    except (InputError, JobError, Fault, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
