"""`longrein export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    messages: Annotated[bool, typer.Option("--messages", help="Give chat messages in place of token ids.")] = False,
) -> None:
    """Print a run's episodes as JSON Lines."""
    import orjson

    from longrein.runs import export as episodes

    for episode in episodes.export(run, messages):
        typer.echo(orjson.dumps(episode))
