"""Putting an aiohttp app on a port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from longrein.core.errors import JobError


@asynccontextmanager
async def serving(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serve the app during the block, and give its URL."""
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise JobError(f"cannot listen on {host}:{port}: {error.strerror}; take another --port") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
