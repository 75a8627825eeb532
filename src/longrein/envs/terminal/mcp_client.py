"""The tools of a task's MCP servers, as tools of its World. Each server is reached from inside the sandbox."""

import asyncio
import base64
import json
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from longrein.core.errors import Fault
from longrein.core.images import FORMATS, BadImage, Image, Part, as_lines, concatenated, rewritten
from longrein.core.masking import mask
from longrein.core.sandbox import MAX_OUTPUT, Output, Process, Sandbox, SandboxLost
from longrein.core.world import Tool
from longrein.envs.terminal.task import McpServer
from longrein.system.background import in_background
from longrein.system.clock import Clock

START_TIMEOUT = 60
_MAX_MESSAGE = 32 * 2**20
_CONNECT = 'exec 2>/dev/null 3<>"/dev/tcp/$0/$1" || exit; cat <&0 >&3 & cat <&3; kill $!'
_AWAIT_PORT = 'until { :; } 2>/dev/null 3<>"/dev/tcp/$0/$1"; do sleep 0.2; done'


@asynccontextmanager
async def open_tools(server: McpServer, sandbox: Sandbox, others: Sequence[Tool]) -> AsyncIterator[tuple[Tool, ...]]:
    """A tool whose name one of `others` has gets its server's name in front."""
    ready: asyncio.Future[tuple[ClientSession, list[types.Tool]]] = asyncio.Future()
    # The SDK's task groups get a task of their own, or they would wrap the episode's errors.
    async with in_background(_stay_connected(server, sandbox, ready)):
        await Clock(sandbox, START_TIMEOUT).wait([ready])
        if not ready.done() or ready.exception():
            cause = _cause(ready.exception()) if ready.done() else f"no answer within {START_TIMEOUT} s"
            raise Fault(f"its MCP server {server.name} did not start: {cause}")
        session, tools = ready.result()
        taken = {tool.name for tool in others}
        yield tuple(
            Tool(
                f"{server.name}_{tool.name}" if tool.name in taken else tool.name,
                tool.description or "",
                tool.input_schema,
                partial(_call, session, sandbox, tool.name),
            )
            for tool in tools
        )


async def _call(session: ClientSession, sandbox: Sandbox, name: str, arguments: Mapping[str, Any], limit: float) -> str:
    """The agent may have broken the server, so a failure is only an answer."""
    try:
        async with Clock(sandbox, limit).timeout():
            result = await session.call_tool(name, dict(arguments))
    except TimeoutError:
        return f"(stopped after {limit:g} seconds)"
    except Exception as error:
        return f"The tool failed: {_cause(error)}"
    return rewritten(result_text(result), _shortened) or "(no output)"


def _shortened(text: str) -> str:
    shortened = Output(MAX_OUTPUT)
    shortened.add(mask(text).encode(errors="replace"))
    return shortened.text()


def result_text(result: types.CallToolResult) -> str:
    parts = [_image(part) or _part_text(part) for part in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = as_lines(parts)
    return concatenated(["Error: ", text]) if result.is_error and not text.lower().startswith("error") else text


def _image(part: types.ContentBlock) -> Part | None:
    """The policy may have made the file that a server sends, so it is told what is wrong with one."""
    match part:
        case types.ImageContent(data=data):
            pass
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data, mime_type=str(kind))) if (
            kind.removeprefix("image/") in FORMATS
        ):
            pass
        case _:
            return None
    try:
        (image := Image.of_base64(data)).size()
    except BadImage as error:
        return f"[image, which cannot be shown: {error}]"
    return image


def _part_text(part: types.ContentBlock) -> str:
    match part:
        case types.TextContent():
            return part.text
        case types.ResourceLink():
            return f"[{part.title or part.name}]({part.uri}) {part.description or ''}".rstrip()
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[{uri}]\n{text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, blob=blob)):
            with suppress(ValueError):  # Servers send any file that they have read as bytes in this way.
                if "\0" not in (text := base64.b64decode(blob).decode()):
                    return f"[{uri}]\n{text}"
            return f"[{uri}, which cannot be shown]"
    return f"[{part.type}, which cannot be shown]"


def _repeats(structured: Any, texts: Sequence[str]) -> bool:
    """Most servers also send it as text. The Python SDK wraps a plain value, and gives each item of a list a text."""
    values = list(map(_parsed, texts))
    forms = [*texts, *values, list(texts), values]
    return structured in values or any(structured == {"result": form} for form in forms if texts)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _cause(error: BaseException | None) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else mask(str(error) or repr(error))


async def _stay_connected(server: McpServer, sandbox: Sandbox, ready: asyncio.Future[Any]) -> None:
    transport = _over_stdio if server.transport == "stdio" else _over_http
    try:
        async with transport(server, sandbox) as (read, write), ClientSession(read, write) as session:
            await session.initialize()
            page = await session.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await session.list_tools(params=types.PaginatedRequestParams(cursor=page.next_cursor))
                tools += page.tools
            ready.set_result((session, tools))
            await asyncio.Event().wait()
    except Exception as error:
        if not ready.done():
            ready.set_exception(error)


@asynccontextmanager
async def _over_stdio(server: McpServer, sandbox: Sandbox) -> AsyncIterator[tuple[Any, Any]]:
    received, read = anyio.create_memory_object_stream[SessionMessage | Exception]()
    write, to_send = anyio.create_memory_object_stream[SessionMessage]()

    async def receive(process: Process) -> None:
        with received, suppress(anyio.BrokenResourceError):
            unread = b""
            while len(unread) < _MAX_MESSAGE and (data := await process.read()):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # Some servers log to their output.
                        await received.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))

    async def send(process: Process) -> None:
        with to_send, suppress(OSError):
            async for item in to_send:
                await process.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    argv = ["sh", "-c", 'exec "$@" 2>/dev/null', server.name, *server.argv]
    async with sandbox.spawn(argv) as process, in_background(receive(process), send(process)):
        yield read, write


@asynccontextmanager
async def _over_http(server: McpServer, sandbox: Sandbox) -> AsyncIterator[tuple[Any, Any]]:
    """Every request goes to a Unix socket of ours, whatever its URL, and from there through bash to the server."""
    url = urlsplit(server.url)
    address = [url.hostname or "", str(url.port or (443 if url.scheme == "https" else 80))]
    await sandbox.run(["bash", "-c", _AWAIT_PORT, *address])
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(_relay(sandbox, address, reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    async def hang_up() -> None:
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)

    async with AsyncExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="longrein-mcp-")) + "/socket"
        stack.push_async_callback(hang_up)
        stack.callback((await asyncio.start_unix_server(accept, path)).close)
        route = httpx2.AsyncHTTPTransport(uds=path)
        client = httpx2.AsyncClient(transport=route, headers=dict(server.headers), timeout=None, trust_env=False)
        if server.transport == "sse":
            connect = sse_client(server.url, httpx_client_factory=lambda *_, **__: client)
        else:
            await stack.enter_async_context(client)
            connect = streamable_http_client(server.url, http_client=client, terminate_on_close=False)
        yield await stack.enter_async_context(connect)


async def _relay(sandbox: Sandbox, address: Sequence[str], reader: asyncio.StreamReader, writer: Any) -> None:
    async def forward(process: Process) -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                await process.write(data)

    try:
        with suppress(OSError, SandboxLost, Fault):
            async with sandbox.spawn(["bash", "-c", _CONNECT, *address]) as process, in_background(forward(process)):
                while data := await process.read():
                    writer.write(data)
                    await writer.drain()
    finally:
        writer.close()
