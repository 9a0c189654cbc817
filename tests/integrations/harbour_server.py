"""A real MCP server for the tests. `harbour_server.py FOLDER [SOCKET]` notes each call in FOLDER/calls."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

folder = Path(sys.argv[1])
server = MCPServer("harbour")


def act(name: str) -> None:
    """Take effect, and then meet the fault that the test has left in FOLDER/fault, once."""
    with (folder / "calls").open("a") as calls:
        calls.write(f"{name}\n")
    fault = folder / "fault"
    if fault.exists():
        what = fault.read_text()
        fault.unlink()
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "freeze":
            time.sleep(60)
        raise KeyError("a bug") if what == "bug" else ToolError(what)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def tide(port: str) -> str:
    """The next high tide."""
    act("tide")
    return f"06:40 at {port}"


@server.resource("harbour://ledger")
def ledger() -> str:
    raise KeyError("a bug")


@server.resource("harbour://berth/{number}")
def berth_record(number: str) -> str:
    raise KeyError("a bug")


@server.tool()
async def book(berth: int) -> str:
    """Book a berth. Berths below zero then crash in something that the tool uses."""
    act("book")
    if berth < 0:
        await server.read_resource("harbour://ledger" if berth == -1 else "harbour://berth/2")
    return f"Booked {berth}"


@server.tool()
async def hang() -> str:
    """Never answers."""
    await asyncio.Event().wait()


@server.tool(name="server.pid")
def pid() -> int:
    """The server's process id."""
    return os.getpid()


async def app(scope, receive, send):
    """Streamable HTTP, which answers one call with the status in FOLDER/status."""
    status = folder / "status"
    if (b"mcp-method", b"tools/call") in scope.get("headers", ()) and status.exists():
        start = {"status": int(status.read_text()), "headers": [(b"retry-after", b"7")]}
        status.unlink()
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": dict(scope["headers"]).get(b"x-api-key", b"")})
    else:
        await mcp_app(scope, receive, send)


if len(sys.argv) > 2:
    import uvicorn

    mcp_app = server.streamable_http_app()
    uvicorn.run(app, fd=int(sys.argv[2]), log_level="critical")
else:
    server.run()
