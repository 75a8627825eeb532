"""`longrein convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from longrein.cli.options import Json, print_json


def convert(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="AReaL's or NeMo Gym's config.", show_default=False)],
    as_json: Json = False,
) -> None:
    """Print the config that matches another trainer's, and list each key that could not be carried over."""
    from longrein.jobs import convert as job
    from longrein.system.yaml_text import dump

    result = job.convert(file)
    if as_json:
        print_json(result)
        return
    lines = [*result.notes, "", "Not carried over:"]
    for reason in dict.fromkeys(result.left_out.values()):
        lines += [f"  {reason}:", *(f"    {key}" for key, own in result.left_out.items() if own == reason)]
    lines = ["".join(c if c.isprintable() else "?" for c in line) for line in lines]
    typer.echo(dump(result.config))
    typer.echo("\n".join(f"# {line}".rstrip() for line in lines))
    if not sys.stdout.isatty():  # the comments have gone to a file
        typer.echo("\n".join(lines), err=True)
