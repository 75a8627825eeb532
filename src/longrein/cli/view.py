"""`longrein view`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from longrein.cli.options import Json


def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    host: Annotated[str, typer.Option(help="Whoever reaches this address can read the runs.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 8642, or else a free one.")] = None,
    as_json: Json = False,
) -> None:
    """Show runs' curves, tasks and episodes in a browser, also while they train. Ctrl-C ends it."""
    import asyncio
    from contextlib import AsyncExitStack, suppress

    from longrein.core.errors import JobError
    from longrein.system.running import run_job
    from longrein.viewer.server import open_viewer

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            try:
                url = await stack.enter_async_context(open_viewer(runs, host, 8642 if port is None else port))
            except JobError:
                url = await stack.enter_async_context(open_viewer(runs, host, port or 0))
            typer.echo(json.dumps({"url": url}) if as_json else f"The viewer is at {url}")
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        run_job(serve())
