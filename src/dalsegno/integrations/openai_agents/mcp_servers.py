"""Keep an MCP server's client from repeating a call, or from passing an error on as a result."""

from __future__ import annotations

from typing import Any

from agents import FunctionTool
from agents.mcp.util import MCPUtil

from dalsegno.failures import Failure, Kind
from dalsegno.integrations.openai_agents.views import view_of


def durable_server(server: object) -> object:
    return server if isinstance(server, _Server) else view_of(server, _Server)


def on_durable_server(tool: FunctionTool) -> FunctionTool:
    """Return the tool to invoke. One that was fetched ahead of the run would call the plain server."""
    if tool._mcp_server_ref is None or isinstance(tool._mcp_server_ref(), _Server):
        return tool
    server, definition = tool._mcp_server_ref.resolve()  # type: ignore[attr-defined]
    return MCPUtil.to_function_tool(definition, view_of(server, _Server), tool.strict_json_schema)  # type: ignore[arg-type]


def reported_errors() -> list[type[Exception]]:
    from dalsegno.integrations.mcp.faults import ReportedError  # which is slow to import

    return [ReportedError]


class _Server:
    __slots__ = ()

    @property
    def max_retry_attempts(self) -> int:
        return 0

    async def call_tool(self, *args: Any, **kwargs: Any) -> Any:
        from mcp.shared.exceptions import (
            ConnectionClosedError,
            RequestTimeoutError,
        )  # these are slow to import

        from dalsegno.integrations.mcp import faults
        from dalsegno.integrations.mcp.results import read_error

        try:
            result = await super().call_tool(*args, **kwargs)  # type: ignore[misc]
        except (ConnectionClosedError, RequestTimeoutError) as error:
            kind = Kind.TIMEOUT if isinstance(error, RequestTimeoutError) else Kind.CONNECTION_LOST
            raise Failure(kind, str(error)) from error
        if result.is_error:
            raise faults.from_report(read_error(result))
        return result
