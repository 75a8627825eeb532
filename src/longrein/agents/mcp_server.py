"""A World's tools as an MCP server of one episode, on loopback, with a secret in its URL."""

import asyncio
import secrets
from collections.abc import AsyncIterator, MutableMapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from longrein.core.images import parts_of
from longrein.core.world import Tool
from longrein.system.background import in_background

_MAX_REQUEST = 4 * 1024**2


@asynccontextmanager
async def serve_tools(tools: Sequence[Tool], timeout: float) -> AsyncIterator[str]:
    """Yield the server's URL. The SDK would pass an outage on to the agent, so the first is raised on exit."""
    by_name = {tool.name: tool for tool in tools}
    failures = list[Exception]()

    async def list_tools(context: object, request: object) -> types.ListToolsResult:
        listed = [types.Tool(name=t.name, description=t.description, input_schema=dict(t.parameters)) for t in tools]
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: object, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name not in by_name:
            return _result(f"There is no tool {request.name!r}.", failed=True)
        try:
            return _result(await by_name[request.name].call(request.arguments or {}, timeout))
        except Exception as error:
            failures.append(error)
            return _result("The tool is out of order.", failed=True)

    server = Server("world", on_list_tools=list_tools, on_call_tool=call_tool)
    manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
    path = f"/{secrets.token_hex(16)}/mcp"
    app = web.Application(client_max_size=_MAX_REQUEST)
    app.router.add_post(path, partial(_as_asgi, manager))
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
    started = asyncio.Event()
    try:
        async with in_background(_run(manager, started)):
            await started.wait()
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}{path}"
    finally:
        await runner.cleanup()
        if failures:
            raise failures[0]


async def _run(manager: StreamableHTTPSessionManager, started: asyncio.Event) -> None:
    """Run the manager in a task of its own, since otherwise its task group would wrap the episode's errors."""
    async with manager.run():
        started.set()
        await asyncio.Future()


def _result(text: str, *, failed: bool = False) -> types.CallToolResult:
    blocks: list[types.ContentBlock] = [
        types.TextContent(type="text", text=part)
        if isinstance(part, str)
        else types.ImageContent(type="image", data=part.base64, mime_type=part.media_type)
        for part in parts_of(text)
    ]
    return types.CallToolResult(content=blocks, is_error=failed)


async def _as_asgi(manager: StreamableHTTPSessionManager, request: web.Request) -> web.Response:
    """Pass a request on to the SDK's ASGI handler.

    With no state and no streams, an exchange is one body in and one body out.
    """
    incoming: asyncio.Queue[MutableMapping[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": await request.read()})
    outgoing: list[MutableMapping[str, Any]] = []

    async def send(event: MutableMapping[str, Any]) -> None:
        outgoing.append(event)

    headers = [(name.lower(), value) for name, value in request.raw_headers]
    scope = {"type": "http", "method": "POST", "path": request.path, "query_string": b"", "headers": headers}
    await manager.handle_request(scope, incoming.get, send)
    head, *parts = outgoing
    body = b"".join(part.get("body", b"") for part in parts)
    return web.Response(status=head["status"], body=body, content_type="application/json")
