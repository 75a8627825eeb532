"""A task's MCP server, with the official SDK:  python mcp_server.py TRANSPORT"""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("files")


@server.tool(name="bash")
def clash() -> str:
    """Has the name of a tool of the shell."""
    return "not the shell"


@server.tool()
def finish(name: str) -> str:
    """Make a file."""
    Path("/app", name).touch()
    return f"made {name}"


server.run(sys.argv[1], **({} if sys.argv[1] == "stdio" else {"port": 8000}))
