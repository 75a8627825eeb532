"""`longrein export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    messages: Annotated[bool, typer.Option("--messages", help="Give chat messages in place of token ids.")] = False,
    predictions: Annotated[bool, typer.Option("--predictions", help="Give SWE-bench's predictions file.")] = False,
    sample: Annotated[int, typer.Option(help="With --predictions: which episode of each task, from 0.")] = 0,
) -> None:
    """Print a run's episodes as JSON Lines."""
    import orjson

    from longrein.runs import export as episodes

    for line in episodes.predictions(run, sample) if predictions else episodes.export(run, messages):
        typer.echo(orjson.dumps(line))
