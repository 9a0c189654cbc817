"""Keep an MCP server's client from repeating a call, or from passing an error on as a result."""

from __future__ import annotations

from typing import Any

from dalsegno.integrations.views import view_of


def durable_server(server: object) -> object:
    return server if isinstance(server, _Server) else view_of(server, _Server)


class _Server:
    __slots__ = ()

    @property
    def max_retry_attempts(self) -> int:
        return 0

    async def call_tool(self, *args: Any, **kwargs: Any) -> Any:
        from dalsegno.integrations.mcp import faults  # which is slow to import
        from dalsegno.integrations.mcp.results import read_error

        result = await super().call_tool(*args, **kwargs)  # type: ignore[misc]
        if result.is_error:
            raise faults.from_report(read_error(result))
        return result
