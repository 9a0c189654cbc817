"""The tools of an MCP server, over stdio or streamable HTTP."""

from dalsegno.extras import require

require("mcp", extra="mcp")

from dalsegno.integrations.mcp.server import MCPServer  # noqa: E402

__all__ = ["MCPServer"]
